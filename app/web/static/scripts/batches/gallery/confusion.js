/** The batch's mistakes by class. Each count opens its images. */

import { fill, h } from "../../lib/dom.js";
import { count, counted } from "../../lib/format.js";
import { link } from "../../lib/route.js";
import { onSameImages } from "../next.js";
import { isOfClassifier } from "../status.js";
import { classNamer, galleryLink, NO_FILTERS } from "./selection.js";

const MOST_IN_MATRIX = 12; // With more classes, most cells are empty, and a list says more.
const MOST_PAIRS = 100;

export function confusionPanel(signal) {
  const element = h("section.card.stack.confusion", { hidden: true, "data-place": "confusion" });
  let drawn;

  /** A table with a column out of view would pass for the whole, so the list takes its place. */
  function fit() {
    const [table, list] = [".matrix", ".confusions"].map((part) => element.querySelector(part));
    if (!table) return;
    table.hidden = false;
    table.hidden = table.offsetWidth > table.parentElement.clientWidth;
    list.hidden = !table.hidden;
  }

  function show({ evaluation, table, selection }) {
    const state = JSON.stringify([table, selection.truth, selection.predicted]);
    if (state === drawn) return;
    drawn = state;
    element.hidden = !isOfClassifier(evaluation) || !table.classes.some((each) => each.predicted);
    fill(element, table.compared ? mistakes(evaluation, table, selection) : unlabelled(evaluation));
    fit();
  }

  addEventListener("resize", fit, { signal });

  return { element, show };
}

function mistakes(evaluation, table, selection) {
  const { compared, mistakes: wrong } = table;
  const nameOf = classNamer(table.classes);
  const names = new Map(table.classes.map(({ index, label }) => [index, nameOf(index, label)]));

  function cellLink({ truth, predicted, images }, attributes, ...children) {
    const about = `${counted(images, "image")} of ${names.get(truth)} predicted as ${names.get(predicted)}`;
    const isShown = truth === selection.truth && predicted === selection.predicted;
    const own = {
      title: about,
      "aria-current": isShown && "true",
      "data-key": `${truth} ${predicted}`,
    };
    return galleryLink(
      { ...NO_FILTERS, truth, predicted },
      { ...own, ...attributes(about) },
      children,
    );
  }

  // Rounding must not turn a batch that has a mistake into 100%.
  const rounded = Math.round((1000 * (compared - wrong)) / compared) / 10;
  const accuracy = wrong ? Math.min(rounded, 99.9) : rounded;
  const all = galleryLink(
    { ...NO_FILTERS, only: "mistakes" },
    { "data-key": "mistakes" },
    counted(wrong, "mistake"),
  );
  return [
    h("h2", {}, `${accuracy}% correct`),
    h("p", {}, wrong ? all : "No mistake", ` in ${counted(compared, "labelled image")}.`),
    table.classes.length <= MOST_IN_MATRIX && matrix(table, names, cellLink),
    h("div.stack.confusions", {}, pairs(table, names, cellLink)),
    wrong > 0 &&
      evaluation.analysis !== "discover" &&
      !evaluation.refused.has("discover") &&
      h("a", { href: onSameImages(evaluation, "discover") }, "Find what misleads the model"),
  ];
}

function matrix({ classes, cells }, names, cellLink) {
  function cell(truth, predicted) {
    const found = cells.find((each) => each.truth === truth.index && each.predicted === predicted);
    if (!found) return h("td", {}, h("span.soft", {}, "0"));
    const tone = truth.index === predicted ? "right" : "wrong";
    const attributes = (about) => ({ class: tone, "aria-label": about });
    const element = cellLink(found, attributes, count(found.images));
    element.style.setProperty("--share", found.images / truth.true);
    return h("td", {}, element);
  }

  const heading = (scope, { index }) =>
    h("th", { scope, title: names.get(index) }, h("span.name", {}, names.get(index)));
  const row = (truth) =>
    h(
      "tr",
      {},
      heading("row", truth),
      classes.map(({ index }) => cell(truth, index)),
    );
  const head = h(
    "tr",
    {},
    h("td"),
    classes.map((each) => heading("col", each)),
  );
  const table = h(
    classes.length > 3 ? "table.matrix.crowded" : "table.matrix",
    {},
    h("caption", {}, "Rows are true classes, and columns predicted."),
    h("thead", {}, head),
    h("tbody", {}, classes.filter((each) => each.true > 0).map(row)),
  );
  return h("div", {}, table);
}

function pairs({ cells }, names, cellLink) {
  const wrong = cells.filter(({ truth, predicted }) => truth !== predicted);
  const item = (cell) => {
    const text = [names.get(cell.truth), names.get(cell.predicted)].map((name) =>
      h("bdi", {}, name),
    );
    const parts = [h("span", {}, text[0], " → ", text[1]), " ", h("b", {}, count(cell.images))];
    return h(
      "li",
      {},
      cellLink(cell, () => ({}), parts),
    );
  };
  const rest = wrong.length - MOST_PAIRS;
  return (
    wrong.length > 0 && [
      h("small", {}, "The commonest confusions, as true → predicted:"),
      h("ul.pairs", {}, wrong.slice(0, MOST_PAIRS).map(item)),
      rest > 0 && h("small", {}, `And ${count(rest)} more, which the filters reach.`),
    ]
  );
}

function unlabelled({ id }) {
  return [
    h("h2", {}, "No labels"),
    h("p.soft", {}, "With a label file, or folders named after classes, the mistakes show here."),
    h(
      "a",
      { href: link("/batches", { source: id, open: "labels" }) },
      "Run these images with a label file",
    ),
  ];
}
