// The charts. Plotly interprets markup in labels, so it receives only numbers and constant names.

import { createElement, getElement } from "./dom.js";

// Each line has a sample's field, a label, and the CSS variable of its colour.
const CHARTS = [
  {
    title: "Connections",
    lines: [["total", "Total", "muted"], ["idle", "Idle", "idle"], ["in_use", "In use", "sql"]],
    minAxisRange: 5,
  },
  { title: "Queue", lines: [["waiting", "Waiting", "waiting"]], minAxisRange: 5 },
  {
    title: "Latency, ms",
    lines: [["latency", "Wait + hold", "sql"], ["wait", "Wait", "waiting"]],
    minAxisRange: 10,
    scale: 1000,
  },
  {
    title: "Requests per second",
    lines: [["served", "Served", "idle"], ["errors", "Errors", "leaked"]],
    minAxisRange: 5,
  },
];

export function createCharts(onReady) {
  for (const chart of CHARTS) {
    const legendItems = chart.lines.map(([, name, colour]) => {
      const item = createElement("span", "legend-item", name);
      item.style.setProperty("--colour", `var(--${colour})`);
      return item;
    });
    chart.node = createElement("div", "plot");
    const caption = createElement("figcaption", "", createElement("b", "", chart.title), ...legendItems);
    getElement("charts").append(createElement("figure", "card", caption, chart.node));
  }
  // Plotly is large, so it loads asynchronously.
  document.head.append(Object.assign(createElement("script"), { src: "plotly.min.js", onload: onReady }));
}

// Plotly cannot parse `light-dark()`, so this reads the computed colour.
function resolveColour(name) {
  const probe = getElement("charts");
  probe.style.outlineColor = `var(--${name})`;
  return getComputedStyle(probe).outlineColor;
}

// Breaks the line where samples are more than `maxInterval` apart, as after a pause.
function insertGaps(samples, maxInterval) {
  return samples.flatMap((sample, index) =>
    index && sample.time - samples[index - 1].time > maxInterval ? [{ time: sample.time }, sample] : [sample],
  );
}

export function renderCharts(recordedSamples, windowSeconds) {
  if (!window.Plotly) return;
  const samples = insertGaps(recordedSamples, windowSeconds / 12);
  const end = Math.max(samples.at(-1)?.time ?? 0, windowSeconds);
  const x = samples.map((sample) => sample.time);
  const [muted, grid, card, text] = ["muted", "line", "card", "text"].map(resolveColour);
  const axis = { fixedrange: true, zeroline: false, gridcolor: grid, nticks: 5, ticks: "" };
  for (const { node, lines, minAxisRange, scale = 1 } of CHARTS) {
    const traces = lines.map(([field, name, variable], index) => {
      const colour = resolveColour(variable);
      return {
        x,
        y: samples.map((sample) => (sample[field] == null ? null : sample[field] * scale)),
        name,
        mode: "lines",
        line: { color: colour, width: 2, dash: field === "total" ? "dot" : "solid" },
        fill: index === lines.length - 1 && scale === 1 ? "tozeroy" : "none",
        fillcolor: colour.replace("rgb(", "rgba(").replace(")", ", 0.14)"),
        hovertemplate: "%{y:,.0f}",
      };
    });
    const axisMaximum = Math.max(minAxisRange, ...traces.flatMap((trace) => trace.y)) * 1.1;
    const layout = {
      width: node.clientWidth,
      height: node.clientHeight,
      margin: { l: 42, r: 22, t: 4, b: 22, pad: 4 },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      font: { color: muted, size: 11, family: getComputedStyle(node).fontFamily },
      showlegend: false,
      hovermode: "x unified",
      hoverlabel: { bgcolor: card, bordercolor: grid, font: { color: text } },
      dragmode: false,
      xaxis: { ...axis, range: [end - windowSeconds, end], showgrid: false, ticksuffix: " s", hoverformat: ".0f" },
      yaxis: { ...axis, range: [-axisMaximum / 50, axisMaximum] },
    };
    Plotly.react(node, traces, layout, { displayModeBar: false });
  }
}
