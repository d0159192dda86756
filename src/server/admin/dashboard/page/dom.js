// Builds and updates elements. Text only ever enters the page as text nodes.

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} className
 * @param {...(Node | string)} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function element(tag, className = "", ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

/**
 * An element of index.html.
 * @template {Element} Kind
 * @param {string} id
 * @param {new () => Kind} kind
 * @returns {Kind}
 */
export function byId(id, kind) {
  const node = document.getElementById(id);
  if (!(node instanceof kind)) throw new Error(`the page has no ${kind.name} #${id}`);
  return node;
}

/**
 * Leaves unchanged text alone, so that a selection survives and screen readers stay quiet.
 * @param {Element} node
 * @param {string} text
 */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/**
 * Sets a message in which commands stand between backticks.
 * @param {Element} node
 * @param {string} message
 */
export function setMessage(node, message) {
  const pieces = message.split("`");
  if (node.textContent === pieces.join("")) return;
  node.replaceChildren(...pieces.map((piece, index) => (index % 2 ? element("code", "", piece) : piece)));
}

/**
 * Sets the text of an element that shows only when it has some.
 * @param {HTMLElement} node
 * @param {string | null | undefined} text
 */
export function setOptionalText(node, text) {
  setText(node, text ?? "");
  node.hidden = !text;
}

/**
 * A button that keeps the focus while it is unavailable, which a disabled one would not.
 * @param {string} className
 * @param {Node | string} label
 * @param {() => void} onClick
 */
export function button(className, label, onClick) {
  const node = element("button", className, label);
  node.type = "button";
  node.addEventListener("click", () => {
    if (node.ariaDisabled !== "true") onClick();
  });
  return node;
}

/**
 * An instance's or a request's name, which opens its details.
 * @param {string} name
 * @param {(name: string) => unknown} open
 */
export function nameButton(name, open) {
  return button("link clipped name", element("bdi", "", name), () => open(name));
}

/**
 * @template Item
 * @typedef {{ node: HTMLElement, update: (item: Item) => void }} Row
 */

/**
 * Returns a function that makes `parent` show a list, with one lasting row for each key.
 * The row that holds the focus is never moved, since moving it would drop the focus.
 * @template Item
 * @param {HTMLElement} parent
 * @param {(item: Item, index: number) => string} keyOf
 * @param {(item: Item) => Row<Item>} createRow
 * @returns {(items: Item[]) => void}
 */
export function keyedList(parent, keyOf, createRow) {
  /** @type {Map<string, Row<Item>>} */
  let rows = new Map();

  return (items) => {
    const previous = rows;
    const focused = [...previous.values()].find((row) => row.node.contains(document.activeElement))?.node;
    rows = new Map();
    items.forEach((item, index) => {
      const key = keyOf(item, index);
      const row = previous.get(key) ?? createRow(item);
      row.update(item);
      rows.set(key, row);
    });
    for (const [key, { node }] of previous) {
      if (rows.has(key)) continue;
      if (node === focused) parent.closest("section")?.focus({ preventScroll: true });
      node.remove();
    }

    let next = parent.firstElementChild;
    for (const { node } of rows.values()) {
      if (node === next || node === focused) next = node.nextElementSibling;
      else parent.insertBefore(node, next);
    }
  };
}

/**
 * Returns a function that fills a `<dl>` with the facts that have a value.
 * @param {HTMLElement} parent
 * @returns {(facts: [string, string | null | undefined][]) => void}
 */
export function factList(parent) {
  const show = keyedList(
    parent,
    (/** @type {[string, string | null | undefined]} */ [name]) => name,
    ([name]) => {
      const value = element("dd");
      return {
        node: element("div", "", element("dt", "", name), value),
        update: ([, text]) => setText(value, text ?? ""),
      };
    },
  );
  return (facts) => show(facts.filter(([, text]) => text));
}
