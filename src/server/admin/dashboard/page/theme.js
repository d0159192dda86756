// The switch between the system's theme, light and dark.

import { byId } from "./dom.js";

const STORAGE_KEY = "baton-theme";
const choice = byId("theme", HTMLSelectElement);

export function startTheme() {
  choice.value = localStorage.getItem(STORAGE_KEY) ?? "system";
  document.documentElement.dataset.theme = choice.value;
  choice.addEventListener("change", () => {
    document.documentElement.dataset.theme = choice.value;
    localStorage.setItem(STORAGE_KEY, choice.value);
  });
}
