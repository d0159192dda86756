// One row of the table of requests.

import { stopButton } from "./actions.js";
import { element, nameButton, setOptionalText, setText } from "./dom.js";
import { capitalised, clock, count, duration } from "./format.js";
import { openRequest } from "./request-panel.js";
import { ROLES, showState } from "./states.js";
import { smallWaterfall } from "./waterfall.js";

/** @import { RequestRecord } from "./shapes.js" */
/** @typedef {{ request: RequestRecord, longestMs: number }} Entry */

/**
 * Empty for a request that needed one try.
 * @param {RequestRecord} request
 */
function triesOf({ attempts, retries, resumes }) {
  const retried = attempts > 1 ? `attempt ${attempts}` : retries > 0 && "retried";
  return capitalised([retried, resumes > 0 && "resumed"].filter(Boolean).join(", "));
}

/** @param {Entry} first */
export function createRow({ request: first }) {
  const open = () => void openRequest(first);
  const [badge, tries] = [element("span", "badge"), element("span", "tries")];
  // A line breaks before the last instance, rather than at a hyphen in a name.
  const [start, last] = [element("span"), element("span", "last")];
  const path = element("td", "path", start, last);
  const [tokens, firstToken] = [element("td", "number optional"), element("td", "number optional")];
  const total = element("td", "number total");
  const stop = stopButton("small");
  const waterfall = smallWaterfall();
  const node = element(
    "tr",
    "",
    element("td", "id", nameButton(first.id, open)),
    element("td", "status", badge, tries),
    element("td", "time optional", clock(first.started_at_ms)),
    path,
    tokens,
    firstToken,
    total,
    element("td", "timeline", waterfall.node),
    element("td", "action", stop.node),
  );
  node.addEventListener("click", ({ target }) => {
    if (target instanceof Element && !target.closest("button")) open();
  });

  /** @param {Entry} entry */
  const update = ({ request, longestMs }) => {
    const route = ROLES.flatMap((role) => request.instances[role] ?? []);
    showState(badge, request.outcome ?? request.status);
    setOptionalText(tries, triesOf(request));
    const error = request.error ?? "";
    const refusal = error && request.tenant !== "default" ? `${request.tenant}: ${error}` : capitalised(error);
    setText(start, route.slice(0, -1).map((instance) => `${instance} → `).join(""));
    setText(last, route.at(-1) ?? refusal);
    path.title = error;
    setText(tokens, `${count(request.tokens.prompt ?? request.tokens.estimated_prompt)} / ${count(request.tokens.output)}`);
    setText(firstToken, duration(request.ttft_ms));
    setText(total, duration(request.duration_ms));
    waterfall.update(request, longestMs);
    stop.update(request);
  };
  return { node, update };
}
