/** The choices above the gallery. Only those are offered that mean something for the batch. */

import { fill, h } from "../../lib/dom.js";
import { count } from "../../lib/format.js";
import { change } from "../../lib/route.js";
import { onSettled } from "../../widgets/commit.js";
import { field } from "../../widgets/fields.js";
import { classNamer, ORDERS, scoresOf, SUBSETS } from "./selection.js";

const TYPING_MILLISECONDS = 200;
// The others' first prediction is only their first output, or the background.
const PREDICTS_A_CLASS = ["classification", "detection"];

export function galleryToolbar(signal) {
  const menus = {
    only: menu("only", "Show"),
    truth: menu("truth", "True class"),
    predicted: menu("predicted", "Predicted"),
    method: menu("method", "Method"),
    benchmark: menu("benchmark", "Benchmark"),
    order: menu("order", "Sort"),
  };
  const search = h("input", {
    type: "search",
    placeholder: "File or class",
    maxlength: 200,
    oninput,
  });
  let typing = null;

  function oninput() {
    clearTimeout(typing);
    typing = setTimeout(() => {
      typing = null;
      if (!signal.aborted) change({ search: search.value || null, page: null }, { replace: true });
    }, TYPING_MILLISECONDS);
  }

  /** `table` is the batch's confusion table, and `numbers` are those that its images have. */
  function show(selection, evaluation, table, numbers) {
    const { methods, benchmarks } = scoresOf(evaluation);
    const nameOf = classNamer(table.classes);
    const classes = (side) => [
      ["", "Any"],
      ...table.classes
        .filter((each) => each[side] > 0)
        .map((each) => [each.index, nameOf(each.index, each.label), each[side]])
        .sort((a, b) => a[1].localeCompare(b[1]))
        .map(([index, name, images]) => [
          index,
          selection.cue ? name : `${name} (${count(images)})`,
        ]),
    ];
    const applies = ({ needsLabels, analyses }) =>
      (!needsLabels || table.compared) && (analyses?.includes(evaluation.analysis) ?? true);
    const subsets = [...SUBSETS]
      .filter(([name, subset]) => applies(subset) || name === selection.only)
      .map(([name, { title }]) => [name, title]);
    const lacks = (sort) => ["probability", "value"].includes(sort) && !numbers.includes(sort);
    const orders = selection.orders
      .filter((name) => !lacks(ORDERS.get(name).sort) || name === selection.order)
      .map((name) => [name, ORDERS.get(name).title]);
    const plain = (names) => names.map((name) => [name, name]);
    const options = {
      only: [["", "All images"], ...subsets],
      truth: classes("true"),
      predicted: PREDICTS_A_CLASS.includes(evaluation.task) ? classes("predicted") : [["", "Any"]],
      method: plain(methods),
      benchmark: plain(benchmarks),
      order: orders,
    };
    for (const name in menus) menus[name].show(options[name], selection[name] ?? "");
    if (typing === null) search.value = selection.search;
  }

  const fields = [...Object.values(menus).map((each) => each.element), field("Search", search)];
  return { element: h("div.filters", {}, fields), show };
}

function menu(name, label) {
  const control = onSettled(h("select"), (value) => change({ [name]: value || null, page: null }));
  const element = Object.assign(field(label, control), { hidden: true });
  let offered;

  /** An address may name a class that none of the images has. */
  function show(options, value) {
    const isMissing = value !== "" && !options.some(([each]) => each === value);
    const all = isMissing ? [...options, [value, `#${value} (0)`]] : options;
    // New options would close the menu on a user who has it open, while a run goes on.
    if (offered !== (offered = JSON.stringify(all)))
      fill(
        control,
        all.map(([each, text]) => h("option", { value: each }, text)),
      );
    control.value = value;
    element.hidden = all.length < 2;
  }

  return { element, show };
}
