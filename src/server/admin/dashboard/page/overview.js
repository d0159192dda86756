// The top of the page: readiness, findings, headline figures and charts.

import { Chart } from "./chart.js";
import { byId, element, factList, keyedList, setMessage, setText } from "./dom.js";
import { amount, capitalised, count, duration, percent, seconds } from "./format.js";

/** @import { Fleet, ModelReadiness, Readiness, Stats } from "./shapes.js" */
/** @typedef {{ tone: string, message: string, advice: string }} Notice */

/** @type {Record<string, string>} */
const READINESS = {
  required_met_epd: "Encode, prefill and decode instances are serving.",
  required_met: "A pair or a hybrid is serving.",
  unknown: "Prefill and decode instances are active, but none of them pair.",
  encode_prefill: "No decode instance is active.",
  only_prefill: "No decode instance is active.",
  only_decode: "No prefill instance is active.",
  only_encode: "No prefill or decode instance is active.",
  none: "No instance is active.",
};

const charts = [
  new Chart({
    title: "Time to first token",
    format: duration,
    leastTop: 100,
    series: [
      { field: "p50_ttft_ms", label: "median", tone: "prefill" },
      { field: "p99_ttft_ms", label: "p99", tone: "muted" },
    ],
  }),
  new Chart({
    title: "Time between tokens",
    format: duration,
    leastTop: 20,
    series: [
      { field: "p50_itl_ms", label: "median", tone: "decode" },
      { field: "p99_itl_ms", label: "p99", tone: "muted" },
    ],
  }),
  new Chart({
    title: "Throughput",
    format: amount,
    leastTop: 10,
    series: [{ field: "throughput_tps", label: "output tokens/s", tone: "decode" }],
  }),
  new Chart({
    title: "Requests and queue",
    format: count,
    leastTop: 4,
    series: [
      { field: "active_requests", label: "in flight", tone: "accent" },
      { field: "queue_depth", label: "queued", tone: "warn" },
    ],
  }),
  new Chart({
    title: "Prompt cache hits",
    format: percent,
    leastTop: 1,
    series: [
      { field: "cache_hit_rate", label: "reported", tone: "prefill" },
      { field: "predicted_cache_hit_rate", label: "predicted", tone: "muted" },
    ],
  }),
];
byId("charts", HTMLElement).append(...charts.map(({ node }) => node));

const showFigures = factList(byId("figures", HTMLElement));

const showModels = keyedList(
  byId("models", HTMLElement),
  (/** @type {[string, ModelReadiness]} */ [name]) => name,
  ([name]) => {
    const node = element("li", "badge clipped", name);
    return {
      node,
      update([, model]) {
        node.dataset.tone = verdictOf(model).tone;
        node.title = `${name}: ${model.state}`;
      },
    };
  },
);

const showNotices = keyedList(
  byId("findings", HTMLElement),
  (/** @type {Notice} */ _, index) => String(index),
  () => {
    const [message, advice] = [element("span"), element("span", "note")];
    const node = element("li", "dotted", element("p", "", message, " ", advice));
    return {
      node,
      update(notice) {
        node.dataset.tone = notice.tone;
        setText(message, notice.message);
        setMessage(advice, notice.advice);
      },
    };
  },
);

/** @param {ModelReadiness} readiness */
function verdictOf({ ready, runnable }) {
  if (ready) return { title: "Ready", tone: "good" };
  return runnable ? { title: "Degraded", tone: "warn" } : { title: "Not serving", tone: "bad" };
}

/** @param {ModelReadiness} readiness */
function explain({ state, runnable, reason }) {
  const detail = reason ? `${capitalised(reason)}.` : READINESS[state];
  if (state.startsWith("required_met")) return detail;
  return `${detail} ${runnable ? "Whole requests go to the instances that remain." : "Requests get 503."}`;
}

/**
 * @param {{ title: string, tone: string }} verdict
 * @param {string} detail
 */
export function showVerdict({ title, tone }, detail) {
  byId("readiness", HTMLElement).dataset.tone = tone;
  setText(byId("readiness-title", HTMLElement), title);
  setText(byId("readiness-detail", HTMLElement), detail);
  document.title = `${title} · Baton`;
}

/**
 * Everything that needs a look, the worst first.
 * @param {[string, ModelReadiness][]} models
 * @param {Fleet} fleet
 * @param {Stats} stats
 * @returns {Notice[]}
 */
function noticesOf(models, fleet, stats) {
  const several = models.length > 1;
  const unhealthy = fleet.instances.filter(({ state }) => state === "unhealthy").map(({ id }) => id);
  const notices = [
    ...models
      .filter(([, { ready }]) => several && !ready)
      .map(([name, model]) => ({ tone: verdictOf(model).tone, message: `${name} is not ready.`, advice: explain(model) })),
    ...fleet.sources
      .filter(({ error }) => error)
      .map(({ name, error }) => ({ tone: "bad", message: `The ${name} source is failing.`, advice: error ?? "" })),
    ...stats.findings.map(({ severity, model, message, advice }) => ({
      tone: severity === "critical" ? "bad" : "warn",
      message: several && model ? `${model}: ${message}.` : `${message}.`,
      advice: advice ?? "",
    })),
  ];
  if (unhealthy.length > 0) {
    const message = unhealthy.length === 1 ? `${unhealthy[0]} is unhealthy.` : `${unhealthy.length} instances are unhealthy.`;
    notices.push({ tone: "warn", message, advice: "An instance returns to service when its probes pass." });
  }
  return notices.sort((a, b) => Number(b.tone === "bad") - Number(a.tone === "bad"));
}

/**
 * @param {Stats} stats
 * @returns {Notice}
 */
function noFindings({ requests, window_seconds, targets }) {
  if (!requests) return { tone: "muted", message: "No findings.", advice: "No request has finished lately, so there is nothing to judge." };
  const aims = `${duration(targets.ttft_ms)} to the first token and ${duration(targets.itl_ms)} between tokens`;
  return { tone: "good", message: `No findings in the last ${seconds(window_seconds)}.`, advice: `The targets are ${aims}.` };
}

/**
 * @param {Readiness} readiness
 * @param {Fleet} fleet
 * @param {Stats} stats
 */
export function showOverview(readiness, fleet, stats) {
  const models = Object.entries(readiness.models);
  const ready = models.filter(([, model]) => model.ready).length;
  // The top level shows the best model, which must not hide the others.
  if (readiness.ready && ready < models.length) {
    showVerdict({ title: "Partly ready", tone: "warn" }, `${ready} of ${models.length} models can be served in full.`);
  } else {
    showVerdict(verdictOf(readiness), explain(readiness));
  }
  showModels(models);

  const notices = noticesOf(models, fleet, stats);
  showNotices(notices.length > 0 ? notices : [noFindings(stats)]);
  showFigures([
    ["Requests/s", amount(stats.request_arrival_rate)],
    ["Within targets", percent(stats.slo_compliance_rate)],
    ["Errors", percent(stats.error_rate)],
    ["KV cache used", percent(stats.kv_cache_occupancy)],
    ["Cost per 1k tokens", stats.estimated_cost_per_1k?.toPrecision(2)],
    ["Served in all", count(stats.totals.served)],
  ]);
  for (const chart of charts) chart.update(stats, stats.history);
  const about = `Baton ${stats.version}, up for ${seconds(stats.uptime_seconds)}.`;
  setText(byId("about", HTMLElement), `${about} Rates and percentiles cover the last ${seconds(stats.window_seconds)}.`);
}
