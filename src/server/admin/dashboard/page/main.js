// Reads the admin API, hands the answers to each section, and says when they are out of date.

import { call, describe } from "./api.js";
import { byId, setOptionalText, setText } from "./dom.js";
import { onFleetFilter, showFleet } from "./fleet.js";
import { clock } from "./format.js";
import { showInstancePanel } from "./instance-panel.js";
import { showOverview, showVerdict } from "./overview.js";
import { keepRefreshing } from "./refresh.js";
import { refreshRequestPanel } from "./request-panel.js";
import { refreshRequests } from "./requests.js";
import { startSettings } from "./settings.js";
import { startTheme } from "./theme.js";

/** @import { Fleet, Readiness, Stats } from "./shapes.js" */

const main = byId("main", HTMLElement);
/** @type {{ at: number, fleet: Fleet, stats: Stats } | undefined} */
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
  /** @type {[Readiness, Fleet, Stats] | void} */
  const answers = await Promise.all([
    call("GET", "readyz", { alsoAccept: 503 }),
    call("GET", "instances"),
    call("GET", "stats"),
  ]).catch(showOutage);
  if (!answers) return;

  const [readiness, fleet, stats] = answers;
  latest = { at: Date.now(), fleet, stats };
  showOverview(readiness, fleet, stats);
  showFleet(fleet, stats);
  showInstancePanel(fleet, stats);
  main.hidden = false;

  const instances = fleet.instances.map(({ id }) => id);
  await Promise.all([refreshRequests(instances, Object.keys(readiness.models)), refreshRequestPanel()]).then(
    () => showConnection(null),
    showOutage,
  );
}

startTheme();
startSettings();
onFleetFilter(() => latest && showFleet(latest.fleet, latest.stats));
void keepRefreshing(refresh);
