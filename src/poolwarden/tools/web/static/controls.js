// The playground's presets and sliders. The URL's query string mirrors their state.

import { createElement, getElement, setText } from "./dom.js";
import { capitalize, formatCount } from "./format.js";

const URL_UPDATE_DELAY_MS = 150; // browsers rate-limit history.replaceState
const PRESET_TITLES = { "slow-query-storm": "Slow-query storm" };
const SWITCH_PARAMETERS = { protected: "protections", writes_first: "writes_first" };

const getPresetTitle = (name) => PRESET_TITLES[name] ?? capitalize(name).replace("-", " ");
const formatSwitch = (isOn) => (isOn ? "on" : "off");
const formatSliderValue = (value, unit) => formatCount(value) + (/^[a-z]/.test(unit) ? ` ${unit}` : unit);

// The spelling of `poolwarden simulate`. The decimal point keeps 100% distinct from 1%.
function formatParameter(value, unit) {
  if (unit === "%") return value === 100 ? "1.0" : value / 100;
  return /^[a-z]/.test(unit) ? value + unit : value;
}

export class Controls {
  #presets;
  #sliders;
  #onChange;
  #urlTimer;

  // `onChange` receives `{ isNewRun }`.
  constructor({ presets, sliders, speeds, settings, speed }, onChange) {
    this.#presets = presets;
    this.#sliders = sliders;
    this.#onChange = onChange;
    this.settings = settings;
    this.#createInputs(speeds);
    getElement("speed").value = speed;
    this.#render();
  }

  get preset() {
    return this.#presets[this.settings.preset];
  }

  get speed() {
    return Number(getElement("speed").value);
  }

  updateSettings(changes) {
    const settings = { ...this.settings, ...changes };
    // Keep min_size <= max_size by moving the slider that was not changed.
    if ("max_size" in changes) settings.min_size = Math.min(settings.min_size, settings.max_size);
    settings.max_size = Math.max(settings.min_size, settings.max_size);
    this.settings = settings;
    this.#render();
    this.#onChange({ isNewRun: false });
  }

  loadPreset(name, speed = this.#presets[name].speed) {
    this.settings = { ...this.#presets[name].settings };
    getElement("speed").value = speed;
    this.#render();
    this.#onChange({ isNewRun: true });
  }

  #createInputs(speeds) {
    for (const name of Object.keys(this.#presets)) {
      const button = createElement("button", "", getPresetTitle(name));
      button.dataset.preset = name;
      button.onclick = () => this.loadPreset(name);
      getElement("presets").append(button);
    }
    const groups = Object.groupBy(Object.entries(this.#sliders), ([, slider]) => slider.group);
    for (const [group, sliders] of Object.entries(groups)) {
      const rows = sliders.map(([key, slider]) => this.#createSlider(key, slider));
      getElement("controls").append(createElement("fieldset", "", createElement("legend", "", group), ...rows));
    }
    getElement("controls").lastChild.append(getElement("writes-first-switch"));
    getElement("set-timeout").after(getElement("shedding-note"));
    getElement("speed").append(...speeds.map((speed) => new Option(`${speed}×`.replace("0.25", "¼"), speed)));
    getElement("speed").onchange = () => this.#render();
    getElement("controls").onsubmit = (event) => event.preventDefault();
    getElement("protected").onchange = ({ target }) => this.updateSettings({ protected: target.checked });
    getElement("writes-first").onchange = ({ target }) => this.updateSettings({ writes_first: target.checked });
    getElement("reset").onclick = () => this.loadPreset(this.settings.preset, this.speed);
  }

  #createSlider(key, { label, minimum, maximum, step }) {
    const id = `set-${key}`;
    const input = Object.assign(createElement("input"), { type: "range", id, min: minimum, max: maximum, step });
    input.oninput = () => this.updateSettings({ [key]: input.valueAsNumber });
    const labelNode = Object.assign(createElement("label", "", label), { htmlFor: id });
    return createElement("div", "slider", labelNode, createElement("span"), input);
  }

  #render() {
    const { settings } = this;
    for (const [key, { minimum, maximum, unit }] of Object.entries(this.#sliders)) {
      const input = getElement(`set-${key}`);
      input.value = settings[key];
      input.ariaValueText = formatSliderValue(settings[key], unit);
      input.style.setProperty("--fraction", (settings[key] - minimum) / (maximum - minimum));
      setText(input.previousSibling, input.ariaValueText);
    }
    for (const button of getElement("presets").children) {
      button.ariaPressed = String(button.dataset.preset === settings.preset);
    }
    setText(getElement("description"), this.#describeScenario());
    getElement("protected").checked = settings.protected;
    setText(getElement("protections"), settings.protected ? "On, as in poolwarden" : "Off, as in most pools");
    getElement("writes-first").checked = settings.writes_first;
    setText(getElement("writes-first-effect"), settings.writes_first ? "A write pins the connection" : "Off: it only reads at first");
    clearTimeout(this.#urlTimer);
    this.#urlTimer = setTimeout(() => this.#updateUrl(), URL_UPDATE_DELAY_MS);
  }

  #listChangedKeys() {
    return Object.keys(this.settings).filter((key) => this.settings[key] !== this.preset.settings[key]);
  }

  // A preset's description holds only for its default settings.
  #describeScenario() {
    const { settings, preset } = this;
    const changes = this.#listChangedKeys().map((key) => {
      if (key in SWITCH_PARAMETERS) return `${SWITCH_PARAMETERS[key].replace("_", " ")} ${formatSwitch(settings[key])}`;
      const { label, unit } = this.#sliders[key];
      const [current, original] = [settings, preset.settings].map((values) => formatSliderValue(values[key], unit));
      return `${label[0].toLowerCase()}${label.slice(1)} ${current} (was ${original})`;
    });
    return changes.length ? `Changed from the preset: ${changes.join(", ")}.` : preset.description;
  }

  #updateUrl() {
    const { settings } = this;
    const query = new URLSearchParams({ preset: settings.preset });
    for (const key of this.#listChangedKeys()) {
      if (key in SWITCH_PARAMETERS) query.set(SWITCH_PARAMETERS[key], formatSwitch(settings[key]));
      else query.set(key, formatParameter(settings[key], this.#sliders[key].unit));
    }
    if (this.speed !== this.preset.speed) query.set("speed", this.speed);
    history.replaceState(null, "", `?${query}`);
  }
}
