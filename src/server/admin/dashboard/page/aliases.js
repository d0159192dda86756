// Each alias's models side by side, with their figures and their weights to edit.

import { call, describe } from "./api.js";
import { button, byId, element, keyedList, setOptionalText, setText } from "./dom.js";
import { capitalised, count, duration, percent } from "./format.js";
import { announce, callAsAdmin } from "./prompts.js";
import { refreshNow } from "./refresh.js";

/** @import { Alias, Stats } from "./shapes.js" */

/** Each model's figures cost one call a second. */
const MOST_MEASURED = 16;

/** @type {[string, (stats: Stats) => string][]} */
const FIGURES = [
  ["Requests", (stats) => count(stats.requests)],
  ["Errors", (stats) => percent(stats.error_rate)],
  ["In target", (stats) => percent(stats.slo_compliance_rate)],
  ["First token", (stats) => duration(stats.p50_ttft_ms)],
  ["Token gap", (stats) => duration(stats.p50_itl_ms)],
  ["Cache hits", (stats) => percent(stats.cache_hit_rate)],
];

/** @type {Map<string, Stats>} */
let figures = new Map();

/**
 * One of the names that an alias lists, which may be another alias.
 * @param {string} alias
 * @param {string} model
 */
function targetColumn(alias, model) {
  const [weight, share, bar] = [element("input"), element("span", "share"), element("span")];
  Object.assign(weight, { name: model, inputMode: "decimal", ariaLabel: `Weight of ${model} in ${alias}` });
  const values = FIGURES.map(() => element("dd"));
  const list = element("dl", "", ...FIGURES.map(([title], at) => element("div", "", element("dt", "note", title), values[at])));
  const [title, meter] = [element("h4", "clipped", model), element("div", "meter", bar)];
  [title.title, meter.dataset.tone] = [model, "accent"];
  const node = element("li", "", title, element("div", "weight", share, element("label", "note", "Weight", weight)), meter, list);
  /** @param {{ alias: Alias, isEdited: boolean }} state */
  const update = ({ alias: { models, targets }, isEdited }) => {
    const [target, stats] = [targets.find((it) => it.model === model), figures.get(model)];
    if (!isEdited) weight.value = String(models[model]);
    setText(share, !target ? "An alias" : target.runnable ? percent(target.share) : "Not runnable");
    share.classList.toggle("problem", target?.runnable === false);
    bar.style.width = `${100 * (target?.share ?? 0)}%`;
    list.hidden = !stats;
    if (stats) FIGURES.forEach(([, format], at) => setText(values[at], format(stats)));
  };
  return { node, update };
}

/** @param {Alias} alias */
function aliasCard({ name }) {
  const [columns, problem] = [element("ul", "targets"), element("p", "problem")];
  const showColumns = keyedList(
    columns,
    (/** @type {{ model: string, alias: Alias, isEdited: boolean }} */ { model }) => model,
    ({ model }) => targetColumn(name, model),
  );
  let isEdited = false;
  const apply = async () => {
    const inputs = [...columns.querySelectorAll("input")];
    if (!inputs.every(({ value }) => /^\d*\.?\d+$/.test(value.trim()))) return announce("Each weight must be a number, 0 or more", "bad");
    const models = Object.fromEntries(inputs.map((input) => [input.name, Number(input.value)]));
    try {
      await callAsAdmin("PUT", `aliases/${encodeURIComponent(name)}`, { body: { models } });
      isEdited = false;
      announce(`${name} has its new weights`, "good");
      refreshNow();
    } catch (error) {
      announce(describe(error), "bad");
    }
  };
  const submit = button("small", "Apply", () => void apply());
  submit.ariaLabel = `Apply the weights of ${name}`;
  columns.addEventListener("input", () => (isEdited = true));
  columns.addEventListener("keydown", ({ key }) => key === "Enter" && void apply());
  return {
    node: element("article", "card alias", element("header", "", element("h3", "", name), submit), problem, columns),
    /** @param {Alias} alias */
    update(alias) {
      setOptionalText(problem, alias.problem && capitalised(alias.problem));
      showColumns(Object.keys(alias.models).map((model) => ({ model, alias, isEdited })));
    },
  };
}

const showCards = keyedList(byId("alias-cards", HTMLElement), (/** @type {Alias} */ { name }) => name, aliasCard);

/**
 * @param {Alias[]} aliases
 * @param {object} knownModels
 */
export async function showAliases(aliases, knownModels) {
  const listed = new Set(aliases.flatMap(({ models }) => Object.keys(models)));
  const measured = [...listed].filter((model) => Object.hasOwn(knownModels, model)).slice(0, MOST_MEASURED);
  /** @type {(model: string) => Promise<[string, Stats]>} */
  const read = async (model) => [model, await call("GET", `stats?${new URLSearchParams({ model, history: "false" })}`, { alsoAccept: 404 })];
  figures = new Map(await Promise.all(measured.map(read)));
  byId("aliases", HTMLElement).hidden = byId("aliases-link", HTMLElement).hidden = aliases.length === 0;
  showCards(aliases);
}
