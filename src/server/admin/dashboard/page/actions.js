// The buttons that pause, resume and drain instances, and stop requests.

import { describe } from "./api.js";
import { button, byId, setText } from "./dom.js";
import { counted } from "./format.js";
import { announce, callAsAdmin, confirmed } from "./prompts.js";
import { refreshNow } from "./refresh.js";
import { isLive } from "./states.js";

/** @import { Instance, RequestRecord } from "./shapes.js" */

/**
 * @param {string} method
 * @param {string} path
 * @param {(answer: any) => string} report
 */
async function act(method, path, report) {
  try {
    announce(report(await callAsAdmin(method, path)), "good");
  } catch (error) {
    announce(describe(error), "bad");
  }
  refreshNow();
}

/** @param {Instance} instance */
function togglePause({ id, state }) {
  const [verb, done] = state === "paused" ? ["resume", "Resumed"] : ["pause", "Paused"];
  return act("POST", `instances/${encodeURIComponent(id)}/${verb}`, () => `${done} ${id}`);
}

/** @param {Instance} instance */
async function drain({ id, load }) {
  const inFlight = load.requests > 0 ? `when it has finished what it holds, now ${counted(load.requests, "request")}` : "at once, as it is idle";
  setText(byId("drain-title", HTMLElement), `Drain ${id}?`);
  setText(
    byId("drain-effect", HTMLElement),
    `It gets no new requests and leaves the fleet ${inFlight}. To take it out only for a while, pause it instead.`,
  );
  if (!(await confirmed(byId("drain", HTMLDialogElement)))) return;
  await act("DELETE", `instances/${encodeURIComponent(id)}`, ({ state }) =>
    state === "removed" ? `Removed ${id}` : `Draining ${id}`,
  );
}

/** @param {RequestRecord} request */
function stop({ id }) {
  return act("POST", `requests/${encodeURIComponent(id)}/stop`, ({ stopped }) =>
    stopped ? `Stopped ${id}` : `${id} had already ended`,
  );
}

/**
 * A button that acts on whichever item it was last given.
 * @template {{ id: string }} Item
 * @param {string} className
 * @param {(item: Item) => unknown} action
 * @param {(item: Item) => { label: string, available: boolean }} stateOf
 */
function actionButton(className, action, stateOf) {
  /** @type {Item} */
  let current;
  const node = button(className, "", () => action(current));
  /** @param {Item} item */
  const update = (item) => {
    current = item;
    const { label, available } = stateOf(item);
    setText(node, label);
    node.ariaLabel = `${label} ${item.id}`;
    node.ariaDisabled = String(!available);
  };
  return { node, update };
}

/** @param {string} className */
export function instanceButtons(className) {
  return [
    actionButton(className, togglePause, ({ state }) => ({
      label: state === "paused" ? "Resume" : "Pause",
      available: state !== "draining",
    })),
    actionButton(className, drain, ({ state }) => ({ label: "Drain", available: state !== "draining" })),
  ];
}

/** @param {string} className */
export function stopButton(className) {
  return actionButton(className, stop, (request) => ({ label: "Stop", available: isLive(request) }));
}
