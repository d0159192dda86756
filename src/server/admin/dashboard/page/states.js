// How the states of instances and requests are named and coloured.

import { setText } from "./dom.js";
import { capitalised } from "./format.js";

/** @import { Instance, RequestRecord, Role, State } from "./shapes.js" */

/** @type {Role[]} In the order that a request meets them. */
export const ROLES = ["encode", "prefill", "decode", "hybrid"];

/** @type {State[]} Those that most need a look come first. */
export const STATES = ["unhealthy", "draining", "paused", "pending", "active"];

/** @type {Record<string, string | undefined>} */
const TONES = {
  active: "good",
  succeeded: "good",
  running: "accent",
  paused: "warn",
  draining: "warn",
  client_error: "warn",
  unhealthy: "bad",
  rejected: "bad",
  failed: "bad",
};

/**
 * @param {HTMLElement} badge
 * @param {string} state
 */
export function showState(badge, state) {
  badge.dataset.tone = TONES[state] ?? "muted";
  setText(badge, capitalised(state.replace("_", " ")));
}

/** @param {RequestRecord} request */
export function isLive({ status }) {
  return status === "pending" || status === "running";
}

/**
 * What is wrong with an instance, or nothing.
 * @param {Instance} instance
 */
export function problemsOf({ endpoints, warnings }) {
  const problems = new Set([...endpoints.map(({ problem }) => problem ?? ""), ...warnings]);
  return [...problems].filter(Boolean).map(capitalised).join(" · ");
}
