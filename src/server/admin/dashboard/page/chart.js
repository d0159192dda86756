// A small time-series chart. Its headline shows the window's figures, or the second under the pointer.

import { element, setText } from "./dom.js";
import { clock, seconds } from "./format.js";

/** @import { Charted, Measure, Point } from "./shapes.js" */

/**
 * @typedef {object} ChartSpec
 * @property {string} title
 * @property {(value: Measure) => string} format
 * @property {number} leastTop The top of the axis while all values are below it.
 * @property {{ field: keyof Charted, label: string, tone: string }[]} series The first is the headline.
 */

/** The chart's own coordinates run from 0 to this, both ways. */
const SIZE = 100;
/** Samples further apart than this are not joined: nothing was measured between them. */
const LONGEST_JOIN_MS = 12_000;
const SHORTEST_SPAN_MS = 60_000;

/**
 * @param {string} tag
 * @param {Record<string, string>} attributes
 */
function shape(tag, attributes) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

/**
 * The next round number at or above `value`.
 * @param {number} value
 */
function roundedUp(value) {
  const magnitude = 10 ** Math.floor(Math.log10(value));
  return magnitude * ([1, 2, 3, 4, 6, 8].find((step) => step * magnitude >= value) ?? 10);
}

/**
 * The unbroken runs of a series.
 * @param {Point[]} samples
 * @param {keyof Charted} field
 */
function runsOf(samples, field) {
  /** @type {{ at: number, value: number }[][]} */
  const runs = [];
  let joinUntil = -Infinity;
  for (const { at_ms: at, [field]: value } of samples) {
    if (value == null) continue;
    if (at > joinUntil) runs.push([]);
    runs[runs.length - 1].push({ at, value });
    joinUntil = at + LONGEST_JOIN_MS;
  }
  return runs;
}

export class Chart {
  /** @type {Point[]} */
  #samples = [];
  /** @type {Charted | undefined} */
  #current;
  /** @type {number | null} The time being inspected, if not the latest. */
  #inspected = null;
  #end = 0;
  #span = SHORTEST_SPAN_MS;
  #spec;
  #series;
  #top = element("span", "axis-top");
  #from = element("span");
  #to = element("span");
  #blank = element("span", "blank", "Nothing measured");
  #cursor = shape("path", { class: "cursor" });

  /** @param {ChartSpec} spec */
  constructor(spec) {
    this.#spec = spec;
    this.#series = spec.series.map(({ field, label, tone }) => {
      const value = element("b");
      const reading = element("span", "", value, element("span", "note dotted", label));
      reading.dataset.tone = tone;
      const [area, line] = ["area", "line"].map((name) => shape("path", { class: name, "data-tone": tone }));
      return { field, value, reading, area, line };
    });

    const svg = shape("svg", { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none", "aria-hidden": "true" });
    const grid = [0, SIZE / 2, SIZE].map((y) => `M0 ${y}H${SIZE}`).join("");
    svg.append(shape("path", { class: "grid", d: grid }), this.#series[0].area);
    svg.append(...this.#series.map(({ line }) => line).reverse(), this.#cursor);
    const plot = element("div", "plot", svg, this.#top, this.#blank);

    this.node = element(
      "figure",
      "card chart",
      element("figcaption", "", spec.title),
      element("p", "readings", ...this.#series.map(({ reading }) => reading)),
      plot,
      element("p", "axis-time", this.#from, this.#to),
    );
    this.#listen(plot);
  }

  /**
   * @param {Charted} current
   * @param {Point[]} samples Oldest first.
   */
  update(current, samples) {
    this.#current = current;
    this.#samples = samples;
    this.#end = samples.at(-1)?.at_ms ?? 0;
    this.#span = Math.max(SHORTEST_SPAN_MS, this.#end - (samples[0]?.at_ms ?? 0));
    const series = this.#series.map((one) => ({ ...one, runs: runsOf(samples, one.field) }));
    const values = series.flatMap(({ runs }) => runs.flat().map(({ value }) => value));
    const top = roundedUp(Math.max(this.#spec.leastTop, ...values));

    for (const { area, line, runs } of series) {
      const paths = runs.map((run) => ({
        start: this.#x(run[0].at),
        points: run.map(({ at, value }) => `${this.#x(at)} ${(SIZE * (1 - value / top)).toFixed(1)}`).join("L"),
      }));
      // The step of no length draws a lone sample as a dot.
      line.setAttribute("d", paths.map(({ points }) => `M${points}h0`).join(""));
      area.setAttribute("d", paths.map(({ start, points }) => `M${start} ${SIZE}L${points}V${SIZE}Z`).join(""));
    }
    this.#blank.hidden = values.length > 0;
    setText(this.#top, values.length > 0 ? this.#spec.format(top) : "");
    setText(this.#from, `${seconds(this.#span / 1000)} ago`);
    this.#inspect(this.#inspected);
  }

  /** @param {number} at */
  #x(at) {
    return (SIZE * (1 - (this.#end - at) / this.#span)).toFixed(2);
  }

  /** @param {HTMLElement} plot */
  #listen(plot) {
    plot.addEventListener("pointermove", (event) => {
      const { right, width } = plot.getBoundingClientRect();
      this.#inspect(this.#end - (this.#span * (right - event.clientX)) / width);
    });
    plot.addEventListener("pointerleave", () => this.#inspect(null));
    this.node.tabIndex = 0;
    this.node.addEventListener("blur", () => this.#inspect(null));
    this.node.addEventListener("keydown", ({ key }) => {
      const from = this.#inspected ?? Infinity;
      if (key === "ArrowLeft") this.#inspect(this.#samples.findLast(({ at_ms }) => at_ms < from)?.at_ms ?? this.#inspected);
      if (key === "ArrowRight") this.#inspect(this.#samples.find(({ at_ms }) => at_ms > from)?.at_ms ?? null);
    });
  }

  /** @param {number | null} time */
  #inspect(time) {
    this.#inspected = time;
    const marked = time === null ? undefined : this.#samples.find(({ at_ms }) => at_ms >= time);
    const shown = marked ?? this.#current;
    for (const { field, value } of this.#series) setText(value, this.#spec.format(shown?.[field]));
    this.#cursor.setAttribute("d", marked ? `M${this.#x(marked.at_ms)} 0V${SIZE}` : "");
    setText(this.#to, marked ? clock(marked.at_ms) : "now");
  }
}
