// The form for the live settings.

import { describe } from "./api.js";
import { byId, setOptionalText } from "./dom.js";
import { announce, callAsAdmin } from "./prompts.js";

/** @import { Settings } from "./shapes.js" */

const dialog = byId("settings", HTMLDialogElement);
const problem = byId("settings-error", HTMLElement);
const policy = byId("policy", HTMLSelectElement);
const split = byId("prefill-decode-split", HTMLSelectElement);
const batchCap = byId("batch-cap", HTMLInputElement);
const kvBudget = byId("kv-budget-fraction", HTMLInputElement);
const priority = byId("priority-routing", HTMLInputElement);
/** @type {Record<string, unknown>} */
let opened = {};

/** @returns {Settings} */
function entered() {
  return {
    policy: policy.value,
    prefill_decode_split: split.value,
    batch_cap: batchCap.value ? batchCap.valueAsNumber : null,
    kv_budget_fraction: kvBudget.value ? kvBudget.valueAsNumber : null,
    priority_routing: priority.checked,
  };
}

async function open() {
  try {
    /** @type {Settings} */
    const settings = await callAsAdmin("GET", "settings");
    opened = { ...settings };
    policy.value = settings.policy;
    split.value = settings.prefill_decode_split;
    batchCap.value = String(settings.batch_cap ?? "");
    kvBudget.value = String(settings.kv_budget_fraction ?? "");
    priority.checked = settings.priority_routing;
    setOptionalText(problem, null);
    dialog.showModal();
  } catch (error) {
    announce(describe(error), "bad");
  }
}

/** Sends only what was changed, so that someone else's change to another setting stands. */
async function apply() {
  const changes = Object.entries(entered()).filter(([key, value]) => value !== opened[key]);
  try {
    if (changes.length > 0) {
      await callAsAdmin("PATCH", "settings", { body: Object.fromEntries(changes) });
      announce("Settings applied", "good");
    }
    dialog.close();
  } catch (error) {
    setOptionalText(problem, describe(error));
  }
}

export function startSettings() {
  byId("settings-open", HTMLButtonElement).addEventListener("click", open);
  byId("settings-cancel", HTMLButtonElement).addEventListener("click", () => dialog.close());
  byId("settings-form", HTMLFormElement).addEventListener("submit", (event) => {
    event.preventDefault();
    void apply();
  });
}
