// Polls the server for frames and renders them. In the playground, each request advances the clock.

import { authenticate, callApi, ConnectionError } from "./api.js";
import { createCharts, renderCharts } from "./charts.js";
import { Controls } from "./controls.js";
import { renderDiagnosis } from "./diagnosis.js";
import { getElement, setParagraphs, setText } from "./dom.js";
import { formatClock } from "./format.js";
import { renderCallSites, renderLegend, renderMetrics, renderPools } from "./pools.js";

const FRAME_INTERVAL_MS = 120;
const CHART_INTERVAL_MS = 500;
const RETRY_INTERVAL_MS = 1000;
const MAX_STEP_MS = 1000; // a suspended tab does not catch up
const WATCH_SAMPLE_COUNT = 120;

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const showNotices = (notices) => setParagraphs(getElement("notice"), notices);

async function fetchSetup() {
  await authenticate();
  return callApi("setup", { query: location.search.slice(1) });
}

class Page {
  tabId = crypto.randomUUID();
  runId = 0;
  samples = [];
  isPaused = false;
  isConnected = true;
  needsFrame = true; // even if paused
  needsRestart = false;
  needsChartUpdate = true;
  chartsRenderedAt = 0;

  constructor(setup) {
    this.setup = setup;
    this.urlWarnings = setup.warnings;
    document.body.className = setup.mode;
    document.title = `poolwarden ${setup.mode}`;
    setText(getElement("mode"), setup.mode);
    document.querySelector("main").hidden = false;
    if (setup.mode === "playground") {
      this.controls = new Controls(setup, (change) => this.handleSettingsChange(change));
      // A page in the back/forward cache keeps its simulation.
      addEventListener("pagehide", ({ persisted }) => {
        if (!persisted) callApi("close", { tab: this.tabId }, { keepalive: true }).catch(() => {});
      });
    }
    const invalidateCharts = () => (this.needsChartUpdate = true);
    renderLegend();
    createCharts(invalidateCharts);
    new ResizeObserver(invalidateCharts).observe(getElement("charts"));
    addEventListener("themechange", invalidateCharts);
    getElement("pause").onclick = () => this.setPaused(!this.isPaused);
    getElement("fix").onclick = () => this.applyFix();
  }

  get chartWindow() {
    return this.controls?.preset.window ?? WATCH_SAMPLE_COUNT * this.setup.interval;
  }

  setPaused(isPaused) {
    this.isPaused = isPaused;
    setText(getElement("pause"), isPaused ? "Resume" : "Pause");
  }

  applyFix() {
    this.needsRestart = this.fix.restart;
    this.controls.updateSettings(this.fix.settings);
    this.setPaused(false);
    getElement("diagnosis").focus({ preventScroll: true }); // the next frame hides the button
  }

  handleSettingsChange({ isNewRun }) {
    this.urlWarnings = [];
    this.needsFrame = true;
    if (isNewRun) {
      this.runId += 1;
      this.samples = [];
      this.needsChartUpdate = true;
    }
  }

  async runPollLoop() {
    for (let polledAt = performance.now(); ; ) {
      const now = performance.now();
      const isRunning = !this.isPaused && !(this.controls && document.hidden);
      const isDue = this.controls || now - polledAt >= this.setup.interval * 1000;
      if (this.needsFrame || (isRunning && isDue)) {
        await this.fetchFrame(isRunning ? Math.min(now - polledAt, MAX_STEP_MS) / 1000 : 0);
      }
      if (isDue) polledAt = now;
      if (this.needsChartUpdate && now - this.chartsRenderedAt >= CHART_INTERVAL_MS) {
        [this.needsChartUpdate, this.chartsRenderedAt] = [false, now];
        renderCharts(this.samples, this.chartWindow);
      }
      await sleep(Math.max(now + FRAME_INTERVAL_MS - performance.now(), 30));
    }
  }

  async fetchFrame(elapsedSeconds) {
    const { tabId: tab, runId: run, needsRestart: restart, controls } = this;
    this.needsFrame = this.needsRestart = false;
    const request = controls
      ? { tab, run, restart, settings: controls.settings, seconds: elapsedSeconds * controls.speed }
      : {};
    try {
      if (!this.isConnected) await this.reconnect();
      const frame = await callApi("frame", request);
      if (run === this.runId) this.renderFrame(frame);
    } catch (error) {
      this.renderError(error);
      this.needsFrame = true;
      await sleep(RETRY_INTERVAL_MS);
    }
  }

  // The restarted command may have different options.
  async reconnect() {
    const setup = await fetchSetup();
    if (setup.mode !== this.setup.mode) location.reload();
    this.setup = setup;
    this.samples = [];
    this.isConnected = true;
  }

  renderError(error) {
    this.isConnected &&= !(error instanceof ConnectionError);
    showNotices([error.message]);
    document.body.classList.add("stale");
    const summary = "The figures are from the last update.";
    renderDiagnosis({ status: { severity: "unknown", headline: "Disconnected", summary } });
  }

  renderFrame(frame) {
    const latestTime = this.samples.at(-1)?.time ?? -1;
    const newSamples = frame.samples.filter(({ time }) => time > latestTime);
    // The time decreases if the server restarted, or evicted this tab's simulation.
    const samples = frame.time < latestTime ? frame.samples : [...this.samples, ...newSamples];
    this.samples = samples.filter(({ time }) => time >= frame.time - this.chartWindow - 1);
    this.needsChartUpdate ||= newSamples.length > 0;
    this.fix = frame.fix;
    document.body.classList.remove("stale");
    showNotices([...this.urlWarnings, ...(frame.notices ?? [])]);
    setText(getElement("clock"), this.controls ? formatClock(frame.time) : new Date().toLocaleTimeString());
    getElement("shedding-note").hidden = !frame.pools.some((pool) => pool.shedding);
    renderMetrics(frame.pools, this.samples.at(-1));
    renderPools(frame.pools, (pool) => this.getPoolLabel(pool, frame.pools.length));
    renderCallSites(frame, !this.controls);
    renderDiagnosis(frame);
  }

  getPoolLabel({ name, process }, poolCount) {
    if (!this.controls) return `${name} · process ${process}`;
    return poolCount > 1 ? `Instance ${process}` : "Connections";
  }
}

// Opening a URL with a new token in the same tab changes only the fragment, which does not reload.
onhashchange = () => location.reload();
try {
  await new Page(await fetchSetup()).runPollLoop();
} catch (error) {
  showNotices([error.message]);
}
