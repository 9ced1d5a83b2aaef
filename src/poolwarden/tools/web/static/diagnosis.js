// The diagnosis card: the server's status, the pool's diagnosis, and the button that applies a fix.

import { createElement, getElement, setChildren, setParagraphs, setText } from "./dom.js";
import { capitalize } from "./format.js";

function renderInlineCode(text) {
  return text.split("`").map((part, index) => createElement(index % 2 ? "code" : "span", "", part));
}

function renderEvidenceLine(line) {
  const isDetail = line.startsWith(" ");
  return createElement("p", isDetail ? "detail" : "", line.trim().replace(/ {2,}/, " "));
}

export function renderDiagnosis({ status, diagnosis, fix }) {
  const [primary, ...secondary] = diagnosis?.findings ?? [];
  const card = getElement("diagnosis");
  card.dataset.cause = diagnosis?.cause ?? "none";
  card.dataset.severity = status.severity;
  setText(getElement("cause"), diagnosis?.cause ?? "");
  setText(getElement("headline"), status.headline);
  setText(getElement("summary"), status.summary);
  const remedy = primary?.remedy ?? status.remedy ?? "";
  getElement("remedy").hidden = !remedy;
  setChildren(getElement("remedy-text"), [createElement("b", "", "Fix: "), ...renderInlineCode(remedy)]);
  getElement("evidence").hidden = !primary;
  setChildren(getElement("evidence"), (primary?.evidence ?? []).map(renderEvidenceLine));
  getElement("fix").hidden = !fix;
  setText(getElement("fix"), fix?.label ?? "");
  setParagraphs(getElement("notes"), [
    ...secondary.map(({ share, summary }) => `Also (${Math.round(share * 100)}%): ${summary}`),
    ...(diagnosis?.caveats ?? []).map(capitalize),
  ]);
}
