/** The choices above the table of images. */

import { fill, h } from "../lib/dom.js";
import { change } from "../lib/route.js";
import { field, select } from "../widgets/fields.js";
import { ORDERS } from "./rows.js";

export function rowFilters(evaluation) {
  const chooses = (name) => ({
    onchange: ({ target }) => change({ [name]: target.value || null, page: null }),
  });
  const benchmark = select([], "", chooses("benchmark"));
  const method = select([], "", chooses("method"));
  const order = select(
    [...ORDERS].map(([name, { title }]) => [name, title]),
    "",
    chooses("order"),
  );
  const oninput = () => change({ search: search.value || null, page: null }, { replace: true });
  const search = h("input", { type: "search", placeholder: "File or class", oninput });

  /** An audit's controls and first gate are not in its plan, and show only in its summary. */
  function offer({ benchmarks, methods, summary }) {
    setOptions(benchmark, [...benchmarks, ...summary.map((each) => each.benchmark)]);
    setOptions(method, ["", ...methods, ...summary.map((each) => each.method)]);
  }

  /** Gives the choices, with a default in place of any that is not on offer. */
  function show(params) {
    for (const [name, control] of Object.entries({ benchmark, method, order })) {
      control.value = params[name] ?? "";
      if (control.selectedIndex < 0) control.selectedIndex = 0;
    }
    if (search.value !== (params.search ?? "")) search.value = params.search ?? "";
    return {
      benchmark: benchmark.value,
      method: method.value,
      order: order.value,
      search: search.value,
    };
  }

  offer(evaluation);
  const fields = [
    field("Benchmark", benchmark),
    field("Method", method),
    field("Show", order),
    field("Search", search),
  ];
  return { element: h("div.params", {}, fields), offer, show };
}

function setOptions(control, values) {
  const [distinct, chosen] = [[...new Set(values)], control.value];
  if (distinct.length === control.length) return;
  fill(
    control,
    distinct.map((value) =>
      h("option", { value, selected: value === chosen }, value || "All methods"),
    ),
  );
}
