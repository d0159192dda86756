// Numbers as people read them. A value that Baton does not know is a dash, never a zero.

/** @import { Measure } from "./shapes.js" */

const UNKNOWN = "–";
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const brief = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const timeOfDay = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });

/** @param {Measure} value */
export function amount(value) {
  return value == null ? UNKNOWN : compact.format(Math.round(value * 10) / 10).replace("K", "k");
}

/** @param {Measure} value */
export function count(value) {
  return value == null ? UNKNOWN : whole.format(value);
}

/** @param {Measure} ms */
export function duration(ms) {
  if (ms == null) return UNKNOWN;
  if (ms < 999.5) return `${brief.format(Math.round(ms * 10) / 10)}\u00a0ms`;
  if (ms < 120_000) return `${brief.format(ms / 1000)}\u00a0s`;
  if (ms < 7_200_000) return `${whole.format(ms / 60_000)}\u00a0min`;
  return `${whole.format(ms / 3_600_000)}\u00a0h`;
}

/** @param {number} value */
export function seconds(value) {
  return duration(Math.max(1, Math.round(value)) * 1000);
}

/** @param {Measure} fraction */
export function percent(fraction) {
  return fraction == null ? UNKNOWN : `${brief.format(Math.round(fraction * 1000) / 10)}%`;
}

/** @param {number} time Milliseconds since 1970. */
export function clock(time) {
  return timeOfDay.format(new Date(time));
}

/**
 * @param {number} value
 * @param {string} noun
 */
export function counted(value, noun) {
  return `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
}

/** @param {string} text */
export function capitalised(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}
