/** A table that scrolls sideways where it does not fit, by keyboard too. */

import { h } from "../lib/dom.js";

export function scrollingTable(name, headings, rows) {
  const head = h(
    "tr",
    {},
    headings.map((heading) => h("th", { scope: "col" }, heading)),
  );
  const table = h("table", {}, h("thead", {}, head), h("tbody", {}, rows));
  return h(
    "div.scroller",
    { role: "region", "aria-label": name, tabindex: 0, "data-key": name },
    table,
  );
}
