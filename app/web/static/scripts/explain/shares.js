/** What mattered beside the pixels: each band, and each further input. */

import { h } from "../lib/dom.js";
import { counted, figure, wholePercent } from "../lib/format.js";
import { bar } from "../widgets/bar.js";
import { disclosure } from "../widgets/fields.js";
import { valueText } from "./inputs/values.js";

const [MOST_IN_VIEW, MOST_NUMBERS] = [13, 8]; // Sentinel-2 has 13 bands.

export function bandShares({ bands }) {
  if (!bands) return null;
  const rows = bands
    .toSorted((a, b) => b.share - a.share)
    .map(({ name, share, drop }) => row([name], share, wholePercent(share), signed(drop)));
  const note =
    "The drop is how far the explained score falls when the band is replaced by its mean. " +
    "A negative one speaks against the answer.";
  return section("How much each band mattered", ["Band", "Share", "Drop"], rows, note);
}

/** An input of a few numbers has a row for each, and a larger one has their sum. */
export function inputShares({ inputs, input_values: values, details }, model) {
  if (!inputs) return null;
  const parts = Object.entries(inputs).flatMap(([name, attribution]) => {
    const [amounts, given] = [attribution, values[name]].map((each) => [each].flat(Infinity));
    if (
      model.inputs[name].is_view ||
      given.length !== amounts.length ||
      given.length > MOST_NUMBERS
    ) {
      const amount = amounts.includes(null) ? null : amounts.reduce((sum, each) => sum + each);
      return { name, value: "in all", amount };
    }
    return amounts.map((amount, place) => ({
      name: amounts.length > 1 ? `${name}[${place}]` : name,
      value: `= ${valueText(given[place])}`,
      amount,
    }));
  });
  const largest = Math.max(...parts.map(({ amount }) => Math.abs(amount))) || 1;
  const rows = parts.map(({ name, value, amount }) =>
    row([name, " ", h("span.soft", {}, value)], Math.abs(amount) / largest, signed(amount)),
  );
  const methods = [...new Set(Object.values(details.inputs_method ?? {}))];
  const note = methods.map((method) => {
    const names = Object.keys(inputs).filter((name) => details.inputs_method[name] === method);
    return `${names.join(", ")}: ${MEANINGS[method] ?? method}. `;
  });
  return section("What the further inputs did", ["Input", "Attribution"], rows, note);
}

const MEANINGS = {
  gradient: "the score’s slope, for one unit more",
  input_x_gradient: "the score’s slope times the value",
  integrated_gradients: "what it adds to the score, compared with zero",
  occlusion: "how far the score falls when it is set to zero",
};

const signed = (value) => (value > 0 ? "+" : "") + figure(value);

function row(name, share, ...figures) {
  const cells = figures.map((each) => h("td", {}, each));
  return h("tr", {}, h("th", { scope: "row" }, h("span.name", {}, name), bar(share)), cells);
}

function section(title, headings, rows, note) {
  const head = () =>
    h(
      "tr",
      {},
      headings.map((each) => h("th", { scope: "col" }, each)),
    );
  const table = (some) => h("table", {}, h("thead", {}, head()), h("tbody", {}, some));
  const rest = rows.slice(MOST_IN_VIEW);
  return h(
    "div.shares",
    { role: "group", "aria-label": title },
    h("b", {}, title),
    table(rows.slice(0, MOST_IN_VIEW)),
    rest.length > 0 && disclosure(counted(rest.length, "other"), table(rest)),
    h("small", {}, note),
  );
}
