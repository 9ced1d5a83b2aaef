// Renders the metrics, each pool's connections and queue, and the table of call sites.

import { createElement, getElement, setChildCount, setChildren, setText } from "./dom.js";
import { formatCount, formatDuration } from "./format.js";

const STATE_LABELS = {
  idle: "Idle",
  sql: "In SQL",
  held: "Held idle",
  leaked: "Leaked",
  detached: "Detached",
  detached_leak: "Leaked, detached",
  dead: "Dead",
  unopened: "Not open",
  waiting: "Waiting",
  opening: "Opening",
  reclaimed: "Reclaimed",
};
const LEGEND_STATES = ["idle", "sql", "held", "leaked", "detached", "dead", "unopened", "waiting"];
const MAX_CELL_COUNT = 200;
const MAX_ROW_COUNT = 30; // of each kind

const createCell = (state) => createElement("i", `cell ${state}`);

export function renderLegend() {
  const items = LEGEND_STATES.map((state) => createElement("li", "", createCell(state), STATE_LABELS[state]));
  getElement("legend").append(...items);
}

export function renderMetrics(pools, sample) {
  const sumField = (key) => pools.reduce((total, pool) => total + pool[key], 0);
  const errorRate = sample?.errors ?? 0;
  setChildren(getElement("in_use"), [
    createElement("span", "", formatCount(sumField("in_use"))),
    createElement("small", "", ` / ${formatCount(sumField("max_size"))}`),
  ]);
  setText(getElement("waiting"), formatCount(sumField("waiting")));
  setText(getElement("latency"), formatDuration(sample?.latency));
  setText(getElement("served"), formatCount(sample?.served ?? 0));
  setText(getElement("errors"), formatCount(errorRate && Math.max(errorRate, 1)));
  getElement("waiting").classList.toggle("warning", sumField("waiting") > 0);
  getElement("errors").classList.toggle("error", errorRate > 0);
}

function createPoolNode() {
  const cells = createElement("div", "cells");
  cells.role = "img";
  const queue = createElement("div", "queue", createElement("div", "dots"), createElement("span"));
  return createElement("div", "pool", createElement("h3"), cells, queue);
}

export function renderPools(pools, getLabel) {
  const isSingle = pools.length === 1;
  getElement("pools").className = isSingle ? "single" : "";
  setChildCount(getElement("pools"), pools.length, createPoolNode).forEach((node, index) => {
    const pool = pools[index];
    const [title, cells, queue] = node.children;
    setText(title, getLabel(pool));
    const isUnhealthy = pool.unhealthy || pool.diagnosis || pool.reclaimed.length;
    node.classList.toggle("unhealthy", !isSingle && Boolean(isUnhealthy));
    renderCells(cells, pool);
    const [dots, caption] = queue.children;
    setChildCount(dots, Math.min(pool.waiting, isSingle ? 180 : 30), () => createCell("waiting"));
    const queueText = pool.waiting ? `${formatCount(pool.waiting)} waiting` : "No queue";
    const details = [pool.shedding && "shedding load", pool.detached && `${formatCount(pool.detached)} detached`];
    setText(caption, [queueText, ...details.filter(Boolean)].join(", "));
  });
}

function renderCells(node, pool) {
  const cellCount = Math.min(Math.max(pool.max_size, pool.connections.length), MAX_CELL_COUNT);
  node.classList.toggle("compact", cellCount > 12);
  setChildCount(node, cellCount, () => createCell("unopened")).forEach((cell, index) => {
    const state = pool.connections[index] ?? "unopened";
    cell.className = `cell ${state}`;
    cell.title = STATE_LABELS[state];
  });
  const groups = Object.entries(Object.groupBy(pool.connections, (state) => state));
  node.ariaLabel = groups.map(([state, group]) => `${group.length} ${STATE_LABELS[state]}`).join(", ") || "Empty";
}

function renderCallSiteRow(row, state, showProcesses) {
  const details = [
    ["held", "detached"].includes(state) && row.now_at && `now at ${row.now_at}`,
    state === "reclaimed" && "dropped without being returned",
    row.statement,
    showProcesses && `process ${row.processes.join(", ")}`,
  ];
  return createElement(
    "tr",
    "",
    createElement("td", "", createElement("span", "state", createCell(state), STATE_LABELS[state])),
    createElement("td", "number", formatCount(row.count)),
    createElement("td", "number", formatDuration(row.longest)),
    createElement(
      "td",
      "call-site",
      createElement("code", "", row.function ? `${row.site} in ${row.function}()` : row.site),
      ...details.filter(Boolean).map((text) => createElement("code", "muted", text)),
    ),
  );
}

export function renderCallSites({ holders, waiters, reclaimed = [] }, showProcesses) {
  const renderRows = (rows, state) =>
    rows.slice(0, MAX_ROW_COUNT).map((row) => renderCallSiteRow(row, state ?? row.state, showProcesses));
  const rows = [...renderRows(reclaimed, "reclaimed"), ...renderRows(holders), ...renderRows(waiters, "waiting")];
  const placeholder = createElement("td", "muted", "No holders or waiters.");
  placeholder.colSpan = 4;
  setChildren(getElement("rows"), rows.length ? rows : [createElement("tr", "", placeholder)]);
}
