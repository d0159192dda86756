// The table of recent requests, and its filters.

import { stopButton } from "./actions.js";
import { call, describe, isRefusal, needsToken, token } from "./api.js";
import { byId, element, keyedList, nameButton, setMessage, setText } from "./dom.js";
import { clock, count, duration } from "./format.js";
import { askForToken } from "./prompts.js";
import { refreshNow } from "./refresh.js";
import { openRequest } from "./request-panel.js";
import { isLive, ROLES, showState } from "./states.js";
import { smallWaterfall } from "./waterfall.js";

/** @import { ApiError } from "./api.js" */
/** @import { RequestRecord } from "./shapes.js" */
/** @typedef {{ request: RequestRecord, longestMs: number }} Entry */

const MOST_ROWS = 25;
const section = byId("requests", HTMLElement);
const table = byId("requests-table", HTMLElement);
const body = byId("requests-rows", HTMLElement);
const summary = byId("requests-summary", HTMLElement);
const empty = byId("requests-empty", HTMLElement);
const locked = byId("requests-locked", HTMLElement);
const unlock = byId("requests-unlock", HTMLButtonElement);
const filters = {
  instance: byId("requests-instance", HTMLSelectElement),
  model: byId("requests-model", HTMLSelectElement),
  status: byId("requests-status", HTMLSelectElement),
  sort: byId("requests-sort", HTMLSelectElement),
};

// A client may reuse the name of a request that has ended.
const showRows = keyedList(body, (/** @type {Entry} */ { request }) => `${request.started_at_ms} ${request.id}`, createRow);
const showInstanceChoices = choices(filters.instance, "Any instance");
const showModelChoices = choices(filters.model, "Any model");

/** @type {{ query: string, requests: RequestRecord[] }} */
let listed = { query: "", requests: [] };
/** @type {string | null | undefined} The token, or the lack of one, that Baton last refused. */
let refusedToken;

for (const filter of Object.values(filters)) filter.addEventListener("change", refreshNow);
unlock.addEventListener("click", promptForToken);

/**
 * Returns a function that fills a filter with names. The chosen one stays, even if it is gone.
 * @param {HTMLSelectElement} select
 * @param {string} anyLabel
 */
function choices(select, anyLabel) {
  const show = keyedList(select, String, (/** @type {string} */ name) => ({
    node: new Option(name || anyLabel, name),
    update() {},
  }));
  return (/** @type {string[]} */ names) => {
    const chosen = select.value;
    show([...new Set(["", ...names, chosen])]);
    if (select.value !== chosen) select.value = chosen;
  };
}

/** @param {Entry} first */
function createRow({ request: { id, started_at_ms } }) {
  const name = nameButton(id, openRequest);
  const badge = element("span", "badge");
  const path = element("td", "path optional clipped");
  const [tokens, firstToken] = [element("td", "number optional"), element("td", "number optional")];
  const total = element("td", "number");
  const stop = stopButton("small");
  const waterfall = smallWaterfall();
  const node = element(
    "tr",
    "",
    element("td", "id", name),
    element("td", "", badge),
    element("td", "time optional", clock(started_at_ms)),
    path,
    tokens,
    firstToken,
    total,
    element("td", "timeline", waterfall.node),
    element("td", "action", stop.node),
  );
  node.addEventListener("click", ({ target }) => {
    if (target instanceof Element && !target.closest("button")) void openRequest(id);
  });

  /** @param {Entry} entry */
  const update = ({ request, longestMs }) => {
    const route = ROLES.flatMap((role) => request.instances[role] ?? []).join(" → ");
    const repeated = request.attempts > 1 ? ` (attempt ${request.attempts})` : "";
    showState(badge, request.outcome ?? request.status);
    setText(path, route ? route + repeated : (request.error ?? ""));
    path.title = request.error ?? route;
    setText(tokens, `${count(request.tokens.prompt ?? request.tokens.estimated_prompt)} / ${count(request.tokens.output)}`);
    setText(firstToken, duration(request.ttft_ms));
    setText(total, duration(request.duration_ms));
    waterfall.update(request, longestMs);
    stop.update(request);
  };
  return { node, update };
}

async function promptForToken() {
  if (!(await askForToken())) return;
  refusedToken = undefined;
  refreshNow();
}

/** @param {ApiError} refusal */
function showLocked(refusal) {
  refusedToken = token();
  listed = { query: "", requests: [] };
  table.hidden = empty.hidden = true;
  locked.hidden = false;
  unlock.hidden = !needsToken(refusal);
  setText(summary, "");
  setMessage(byId("requests-refusal", HTMLElement), describe(refusal));
  if (needsToken(refusal)) void promptForToken();
}

/** Rows must not move from under the pointer or the keyboard's focus. */
function isInUse() {
  const pointed = matchMedia("(hover: hover)").matches && body.matches(":hover");
  return pointed || body.matches(":has(:focus-visible)") || byId("request-panel", HTMLDialogElement).open;
}

/**
 * The same request as it stands now.
 * @param {RequestRecord} request
 * @returns {Promise<RequestRecord[]>} Nothing, if its record is gone.
 */
async function reread(request) {
  if (!isLive(request)) return [request];
  const record = await call("GET", `requests/${encodeURIComponent(request.id)}`, { alsoAccept: 404 });
  return record.id === request.id ? [record] : [];
}

async function load() {
  const chosen = Object.entries(filters).flatMap(([name, { value }]) => (value ? [[name, value]] : []));
  const query = String(new URLSearchParams([...chosen, ["limit", String(MOST_ROWS)]]));
  const isHeld = () => query === listed.query && listed.requests.length > 0 && isInUse();
  if (isHeld()) {
    listed.requests = (await Promise.all(listed.requests.map(reread))).flat();
    setText(summary, "Holding these rows while you use them");
    return;
  }
  const { requests, total } = await call("GET", `requests?${query}`);
  if (isHeld()) return;
  listed = { query, requests };
  setText(summary, total > 0 ? `${count(requests.length)} of ${count(total)} on record` : "");
  setText(empty, chosen.some(([name]) => name !== "sort") ? "No request matches the filters" : "No requests yet");
}

/**
 * @param {string[]} instances
 * @param {string[]} models
 */
export async function refreshRequests(instances, models) {
  showInstanceChoices(instances);
  showModelChoices(models);
  if (refusedToken === token()) return;
  try {
    await load();
  } catch (error) {
    if (!isRefusal(error)) throw error;
    showLocked(error);
    return;
  }
  const longestMs = Math.max(1, ...listed.requests.map(({ duration_ms }) => duration_ms));
  showRows(listed.requests.map((request) => ({ request, longestMs })));
  locked.hidden = true;
  table.hidden = listed.requests.length === 0;
  empty.hidden = !table.hidden;
}

/** @param {string} instance */
export function listRequestsOf(instance) {
  filters.instance.value = instance;
  section.focus();
  section.scrollIntoView();
  refreshNow();
}
