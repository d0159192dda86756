// Paths are from the repository's root, where `npm run lint` starts ESLint.

import js from "@eslint/js";
import globals from "globals";

const parsesMarkup = ["innerHTML", "outerHTML", "insertAdjacentHTML", "setHTMLUnsafe"];

export default [
  js.configs.recommended,
  { rules: { eqeqeq: ["error", "always", { null: "ignore" }], "prefer-const": "error" } },
  {
    files: ["src/**"],
    languageOptions: { globals: globals.browser },
    rules: {
      "no-restricted-properties": [
        "error",
        ...parsesMarkup.map((property) => ({ property, message: "Names must stay text: use textContent." })),
      ],
    },
  },
  { files: ["tests/**"], languageOptions: { globals: globals.node } },
];
