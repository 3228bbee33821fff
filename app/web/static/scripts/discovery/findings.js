/** What a discovery found: the suspected shortcuts first, and the earlier findings it retested. */

import { tabs } from "../batches/frame.js";
import { classNamer } from "../batches/gallery/selection.js";
import { reportLink } from "../batches/report.js";
import { fill, h } from "../lib/dom.js";
import { change } from "../lib/route.js";
import { field, select } from "../widgets/fields.js";
import { lacking } from "../widgets/notices.js";
import { cueCard } from "./card.js";
import { costOf, isReliedOn, MARGIN } from "./effects.js";
import { onceFound } from "./loading.js";
import { recheckForm, recheckTable } from "./recheck.js";
import { backgroundCard, leakList, probeCard, probeTable } from "./whole.js";

const HOW_TO_READ =
  "An image flips if a change alters its answer and the control does not. " +
  `${MARGIN} Click a crop to erase the cue from its image.`;

export function findingsBody(context) {
  return onceFound(context, tabs(context.evaluation, "Cues"), (findings, shared) => {
    const { evaluation, thumbnails } = shared;
    const classes = classesOf(findings);
    const onchange = () => change({ class: menu.value || null });
    const menu = select([["", "All classes"], ...classes], "", { onchange });
    const lists = h("div.stack");

    function update(params) {
      const isKnown = classes.has(params.class);
      menu.value = isKnown ? params.class : "";
      const has = (each) => !isKnown || String(each?.class_index) === params.class;
      const { background, swaps, leaks } = findings;
      const cues = findings.cues.filter(has);
      const probes = findings.probes.filter((probe) => has(probe) || has(probe.mirror));

      function cardOf(finding) {
        if (finding === background) return backgroundCard(background, swaps);
        return cues.includes(finding) ? cueCard(finding, shared) : probeCard(finding);
      }

      const cards = (found) => found.length > 0 && h("div.cues", {}, found.map(cardOf));
      const costliestFirst = (found) => found.toSorted((a, b) => costOf(b) - costOf(a));
      const section = (title, body) => body && [h("h2.eyebrow", {}, title), body];
      const suspects = [...cues, ...probes].filter((each) => each.suspect);
      if (background && isReliedOn(background)) suspects.unshift(background);
      const others = cues.filter((cue) => isReliedOn(cue) && !cue.suspect);
      const isNew = ({ id }) => !findings.recheck?.some((earlier) => earlier.id === id);
      const rest = [background, ...cues.filter(isNew)].filter((each) => each && !isReliedOn(each));
      thumbnails.forget(lists);
      fill(
        lists,
        lacking("this discovery", params.class && !isKnown ? [`class “${params.class}”`] : []),
        section(
          "Suspected shortcuts",
          cards(cuesFirst(costliestFirst(suspects), background)) || h("p.empty", {}, "None was found."),
        ),
        section("Leaks in the files", leaks.length > 0 && leakList(leaks)),
        section("Other cues that the model relies on", cards(costliestFirst(others))),
        section("Properties of the whole image", probes.length > 0 && probeTable(probes)),
        section("Tested, and not confirmed", cards(rest)),
      );
    }

    const more = findings.summary.slice(findings.headline.length);
    const summary = h(
      "section.card.stack.findings",
      { "data-place": "findings" },
      h("header", {}, h("h2", {}, findings.headline, h("span.rest", {}, more)), reportLink(evaluation.id)),
      h("p.soft", {}, HOW_TO_READ),
      h(
        "div.row.ends",
        {},
        classes.size > 1 && field("Class", menu),
        (classes.size > 0 || findings.background) &&
          recheckForm(context.catalog, evaluation, findings.cues, context.signal),
      ),
    );
    const rechecked = findings.recheck && recheckTable(findings, shared);
    return { element: [summary, rechecked, lists], update };
  });
}

/** Moves the cues that the background includes to just before it, as the summary does. */
function cuesFirst(ranked, background) {
  const place = ranked.indexOf(background);
  if (place < 0) return ranked;
  const isIncluded = ({ id }) => background.includes.includes(id);
  const later = ranked.slice(place).toSorted((a, b) => isIncluded(b) - isIncluded(a));
  return [...ranked.slice(0, place), ...later];
}

/** The names of the classes that have a finding, by their index as the address has it. */
function classesOf({ cues, probes }) {
  const all = [...cues, ...probes, ...probes.flatMap(({ mirror }) => mirror ?? [])];
  const labels = new Map(all.map((each) => [each.class_index, each.class]));
  const nameOf = classNamer([...labels.values()].map((label) => ({ label })));
  return new Map([...labels].map(([index, label]) => [String(index), nameOf(index, label)]));
}
