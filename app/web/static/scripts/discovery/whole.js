/** The findings that are about a whole image: its background, its properties and its file. */

import { findingSteps } from "../batches/next.js";
import { badge } from "../batches/status.js";
import { h } from "../lib/dom.js";
import { counted, wholePercent as percent } from "../lib/format.js";
import { accuracyBars } from "../results/figures.js";
import { scrollingTable } from "../widgets/table.js";
import { effectOf, isReliedOn, verdictBadge } from "./effects.js";

const KEPT = {
  masks: "your masks",
  boxes: "your boxes",
  found: "the subject, found by its colour and texture",
  border: "all but a band at the border",
};

export function backgroundCard(background, swaps, evaluation) {
  const { regions, left_out: leftOut, reason } = background;
  const part = regions === "border" ? "border" : "background";

  function example({ name, donor, pictures, answers }) {
    const captions = [name, `Its own class’s ${part}`, `A ${part} of ${donor}`];
    const figures = captions.map((caption, place) => {
      // The server writes bytes in the URL-safe alphabet, which a data URL does not take.
      const jpeg = pictures[place].replaceAll("-", "+").replaceAll("_", "/");
      const answer = h("small", {}, "Answer: ", h("b", {}, h("bdi", {}, answers[place])));
      return h(
        "figure",
        {},
        h("img", { src: `data:image/jpeg;base64,${jpeg}`, alt: "" }),
        h("figcaption", {}, h("small.name", {}, caption), answer),
      );
    });
    return h("div.swapped", {}, figures);
  }

  const omitted = leftOut.length ? ` It leaves out ${counted(leftOut.length, "image")}.` : "";
  return card(background, evaluation, "The background", isReliedOn(background), [
    h("div.swaps", {}, swaps.map(example)),
    h("p.soft", {}, `The outline shows what was kept: ${KEPT[regions]}.${omitted}`),
    h("small", {}, reason),
  ]);
}

export const probeCard = (probe, evaluation) =>
  card(probe, evaluation, probe.id, probe.suspect, [
    probe.accuracy && accuracyBars(probe.accuracy, "fail"),
  ]);

function card(finding, evaluation, title, isSuspect, details) {
  const badges = [
    verdictBadge(finding.verdict, isSuspect),
    isSuspect && badge("suspected shortcut", "fail"),
  ];
  return h(
    "section.card.stack.cue.whole",
    { "data-finding": finding.id },
    h("header", {}, h("h3.name", {}, title), h("div.row", {}, badges)),
    h("p.sentence", {}, finding.sentence),
    details,
    isSuspect && h("div.row", {}, findingSteps(evaluation, finding.id)),
  );
}

export const leakList = (leaks) =>
  h(
    "ul.card.signs.leaks",
    {},
    leaks.map(({ sentence }) => h("li", {}, sentence)),
  );

export function probeTable(probes) {
  function row(probe) {
    const { description, separation, mirror, accuracy, flips, tested } = probe;
    const others = mirror ? ["those of ", h("bdi", {}, mirror.class)] : "the others";
    const finding = ["Images of ", h("bdi", {}, probe.class), ` are ${description} than `, others];
    const pairs = h("small", {}, `In ${percent(separation)} of pairs`);
    const cost = [
      tested > 0 && `${flips} of ${tested} flip`,
      accuracy && h("small", {}, `${percent(accuracy.before)} → ${percent(accuracy.after)} right`),
    ];
    const cells = [verdictBadge(probe.verdict, probe.suspect), cost, effectOf(probe)];
    return h(
      "tr",
      {},
      h("th.name", { scope: "row" }, finding, pairs),
      cells.map((each) => h("td", {}, each)),
    );
  }

  const headings = ["Property", "Verdict", "If it is changed", "Effect of more of it"];
  return h(
    "div.card.probes",
    { "data-place": "probes" },
    scrollingTable("Properties", headings, probes.map(row)),
  );
}
