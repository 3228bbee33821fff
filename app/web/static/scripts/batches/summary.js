/** The mean of each method under each benchmark. */

import { h } from "../lib/dom.js";
import { count, figure } from "../lib/format.js";
import { disclosure } from "../widgets/fields.js";
import { scrollingTable } from "../widgets/table.js";
import { glossary } from "../widgets/terms.js";
import { galleryLink } from "./gallery/selection.js";

export function summaryTable({ analysis, summary, benchmarks: asked }, catalog) {
  if (!summary.length) return null;
  const hasRows = asked.length > 0; // The summary of accuracy has no scores behind it to list.
  const [methods, benchmarks] = ["method", "benchmark"].map((key) => [
    ...new Set(summary.map((each) => each[key])),
  ]);

  function cell(method, benchmark) {
    const { mean, ci95, failed, warned } = summary.find(
      (s) => s.method === method && s.benchmark === benchmark,
    );
    const [choice, key] = [{ benchmark, method, page: null }, `${method} ${benchmark}`];
    const remarks = [
      failed && `${count(failed)} unscored`,
      warned && `${count(warned)} warned`,
    ].filter(Boolean);
    return h(
      "td",
      {},
      hasRows ? galleryLink(choice, { "data-key": key }, figure(mean)) : h("b", {}, figure(mean)),
      ci95 && h("small", {}, ci95.map(figure).join(" to ")),
      remarks.length > 0 && h("small.remark", {}, remarks.join(", ")),
    );
  }

  const rows = methods.map((method) =>
    h(
      "tr",
      {},
      h("th", { scope: "row" }, method),
      benchmarks.map((benchmark) => cell(method, benchmark)),
    ),
  );
  const own = catalog.analyses.get(analysis)?.terms;
  const meanings = (list, names) =>
    names.map((name) => [name, catalog[list].get(name)?.summary ?? own?.[list]?.[name]]);
  const parts = [
    h("small", {}, "Each is a mean over the images, with its 95% interval. Higher is better."),
    scrollingTable("Means", ["Method", ...benchmarks], rows),
    glossary([...meanings("benchmarks", benchmarks), ...meanings("methods", methods)]),
  ];
  // An audit's verdicts say what its many scores come to, so those are put away.
  const content =
    analysis === "audit" ? disclosure("All scores", parts) : [h("h2", {}, "Scores"), parts];
  return h("section.card.stack.means", { "data-place": "means" }, content);
}
