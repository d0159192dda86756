// Reads the admin API, hands the answers to each section, and says when they are out of date.

import { showAliases } from "./aliases.js";
import { call, describe } from "./api.js";
import { noteFleet } from "./consequences.js";
import { byId, setOptionalText, setText } from "./dom.js";
import { choose, chosen } from "./filters.js";
import { onFleetFilter, showFleet } from "./fleet.js";
import { clock } from "./format.js";
import { showInstancePanel } from "./instance-panel.js";
import { showOverview, showVerdict } from "./overview.js";
import { showPools } from "./pools.js";
import { guardPresses } from "./presses.js";
import { announce } from "./prompts.js";
import { keepRefreshing } from "./refresh.js";
import { refreshRequestPanel } from "./request-panel.js";
import { refreshRequests } from "./requests.js";
import { startSettings } from "./settings.js";
import { showTenants } from "./tenants.js";
import { startTheme } from "./theme.js";

/** @import { Alias, Fleet, Pool, Readiness, Stats, Tenant } from "./shapes.js" */

const main = byId("main", HTMLElement);
/** @type {{ at: number, fleet: Fleet, stats: Stats, isOneModel: boolean } | undefined} */
let latest;

/** @param {string | null} outage */
function showConnection(outage) {
  const badge = byId("connection", HTMLElement);
  badge.dataset.tone = outage ? "bad" : "good";
  setText(badge, outage ? "Disconnected" : "Live");
  setOptionalText(byId("outage", HTMLElement), outage);
  main.classList.toggle("stale", outage !== null);
}

/** @param {unknown} error */
function showOutage(error) {
  const age = latest ? ` The figures below are from ${clock(latest.at)}.` : "";
  showConnection(`${describe(error)}.${age} Trying again every second.`);
  showVerdict({ title: "Disconnected", tone: "muted" }, "Whether the fleet is serving is not known.");
}

async function refresh() {
  const model = chosen("model");
  /** @type {[Readiness, Fleet, Stats, { tenants: Tenant[] }, { pools: Pool[] }, { aliases: Alias[] }] | void} */
  const answers = await Promise.all([
    call("GET", "readyz", { alsoAccept: 503 }),
    call("GET", "instances"),
    call("GET", `stats?${new URLSearchParams({ model, models: "false" })}`, { alsoAccept: model ? 404 : undefined }),
    call("GET", "tenants"),
    call("GET", "pools"),
    call("GET", "aliases"),
  ]).catch(showOutage);
  if (!answers || model !== chosen("model")) return;

  const [readiness, wholeFleet, stats, usage, { pools }, { aliases }] = answers;
  if (model && !(Object.hasOwn(readiness.models, model) && stats.totals)) {
    announce(`Baton knows no model ${model}, so all models are shown`, "bad");
    return choose("model", "");
  }
  const fleet = { ...wholeFleet, instances: wholeFleet.instances.filter(({ models }) => !model || models.includes(model)) };
  const tenants = usage.tenants.some(({ name }) => name !== "default") ? usage.tenants : [];
  const isFirst = !latest;
  latest = { at: Date.now(), fleet, stats, isOneModel: model !== "" || Object.keys(readiness.models).length === 1 };
  noteFleet(wholeFleet);
  showOverview(readiness, fleet, stats, model);
  showFleet(fleet, stats, latest.isOneModel);
  showInstancePanel(fleet, stats);
  showPools(pools.filter((pool) => !model || pool.model === model));
  showTenants(tenants);
  main.hidden = false;

  const requests = refreshRequests(fleet.instances.map(({ id }) => id), tenants.map(({ name }) => name));
  const ofModel = aliases.filter(({ targets }) => !model || targets.some((target) => target.model === model));
  await Promise.all([requests, refreshRequestPanel(), showAliases(ofModel, readiness.models)]).then(() => showConnection(null), showOutage);
  // The browser looked for the anchor while the sections were still hidden.
  if (isFirst) document.querySelector(":target")?.scrollIntoView();
}

guardPresses();
startTheme();
startSettings();
onFleetFilter(() => latest && showFleet(latest.fleet, latest.stats, latest.isOneModel));
void keepRefreshing(refresh);
