/** The answer to a batch's question, and the checks that it rests on. */

import { badge } from "../batches/status.js";
import { h } from "../lib/dom.js";
import { disclosure } from "../widgets/fields.js";

const MOST_CHECKS = 8;
const MARKS = { pass: "✓", fail: "✗", inconclusive: "?", neutral: "•" };
const SPOKEN = { pass: "Passed", fail: "Failed", inconclusive: "Not shown", neutral: "Note" };

export function verdict(tone, title, ...sentences) {
  const mark = h("span.tone-mark", { "aria-hidden": "true" }, tone === "fail" ? "!" : MARKS[tone]);
  const text = h("div", {}, h("h2", {}, title), sentences);
  return h("div.verdict", { "data-tone": tone }, mark, text);
}

export function checkList(checks) {
  function line({ tone, reason }) {
    const mark = h("span.tone-mark", { role: "img", "aria-label": SPOKEN[tone] }, MARKS[tone]);
    return h("li", { "data-tone": tone }, mark, h("p", {}, reason));
  }

  const list = (some) => h("ul.checks", {}, some.map(line));
  const rest = checks.slice(MOST_CHECKS);
  return [list(checks.slice(0, MOST_CHECKS)), rest.length > 0 && disclosure("More", list(rest))];
}

/** An audit's checks, each of which judges one method. `methods` is the catalog's. */
export function methodList(checks, methods) {
  const line = ({ tone, reason, method, settings }) =>
    h(
      "li",
      {},
      h(
        "div",
        {},
        h("h3.row", {}, method, " ", badge(tone)),
        h("small", {}, methods.get(method)?.summary, settings && ` With ${settings}.`),
      ),
      h("p", {}, reason),
    );
  return h("ul.verdicts", {}, checks.map(line));
}
