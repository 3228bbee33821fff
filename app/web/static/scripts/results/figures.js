/** Before and after: bars, tables and pictures. */

import { badge } from "../batches/status.js";
import { h } from "../lib/dom.js";
import { count, wholePercent } from "../lib/format.js";
import { bar } from "../widgets/bar.js";
import { scrollingTable } from "../widgets/table.js";

/** `rows` are `[name, share, text]`. The last is the one that matters, and has the tone's colour. */
export function bars(title, rows, tone) {
  const row = ([name, share, text = wholePercent(share)]) =>
    h("div", {}, h("dt", {}, name), h("dd", {}, bar(share), h("b", {}, text)));
  return h("div.bars", { "data-tone": tone }, h("h3", {}, title), h("dl", {}, rows.map(row)));
}

export function accuracyBars({ before, control, after }, tone) {
  const rows = [
    ["As they are", before],
    ["Control", control],
    ["Changed", after],
  ];
  return bars("Accuracy on the images", rows, tone);
}

/** What a finding's change does to an old model and to a new one. */
export function costBars(old, now, tone) {
  const sides = Object.entries({ Before: old, Now: now });
  const flips = ([name, { flips, tested }]) => [
    name,
    flips / tested,
    `${count(flips)} of ${count(tested)}`,
  ];
  const accuracy = ([name, cost]) => [name, cost.accuracy.after];
  return [
    old.tested > 0 && now.tested > 0 && bars("Images that it flips", sides.map(flips), tone),
    old.accuracy && now.accuracy && bars("Accuracy under the change", sides.map(accuracy), tone),
  ];
}

export function classTable(classes) {
  const hasLabels = classes.some((each) => each.before !== null);
  const row = (each) => {
    const accuracies = hasLabels ? [each.before, each.control, each.after].map(wholePercent) : [];
    const cells = [`${count(each.flips)} of ${count(each.images)}`, ...accuracies];
    return h(
      "tr",
      {},
      h("th.name", { scope: "row" }, each.class),
      cells.map((text) => h("td", {}, text)),
    );
  };
  const accuracies = hasLabels ? ["As is", "Control", "Changed"] : [];
  return scrollingTable("By class", ["Class", "Flips", ...accuracies], classes.map(row));
}

/** `meaningOf` explains a benchmark's name, and gives nothing for another. */
export function differenceTable(lines, meaningOf) {
  const row = ({ name, about, old, new: now, difference, interval, tone }) =>
    h(
      "tr",
      { "data-tone": tone },
      h("th.name", { scope: "row" }, name, h("small", {}, about), h("small", {}, meaningOf(name))),
      h("td", {}, old),
      h("td", {}, now),
      h("td", {}, h("b", {}, difference), h("small", {}, interval)),
    );
  return scrollingTable("Old and new", ["Figure", "Old", "New", "Difference"], lines.map(row));
}

export function answerTable(answers) {
  const tones = { fixed: "pass", broken: "fail" };
  const row = ({ name, truths, old, new: now, outcome }) =>
    h(
      "tr",
      {},
      h("th.name", { scope: "row" }, name, " ", badge(outcome, tones[outcome])),
      [truths.join(", ") || "–", old, now].map((text) => h("td.name", {}, text)),
    );
  const table = scrollingTable(
    "Changed answers",
    ["Image", "True", "Old", "New"],
    answers.map(row),
  );
  table.classList.add("long");
  return table;
}

/** One image in its versions, side by side. */
export function versions({ name, pictures }) {
  const figure = ({ caption, answer, url }) =>
    h(
      "figure",
      {},
      h("img", { src: url, alt: "" }),
      h(
        "figcaption",
        {},
        h("small", {}, caption),
        answer && h("b.name", { title: answer }, answer),
      ),
    );
  return h("div.versions", {}, h("div", {}, pictures.map(figure)), h("small.name", {}, name));
}
