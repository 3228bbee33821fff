/** What a discovery found: the suspected shortcuts first, and the earlier findings it retested. */

import { onceFinished } from "../batches/finished.js";
import { tabs } from "../batches/frame.js";
import { classNamer } from "../batches/gallery/selection.js";
import { fill, h } from "../lib/dom.js";
import { change } from "../lib/route.js";
import { STEPS } from "../results/steps.js";
import { verdict } from "../results/verdict.js";
import { field, select } from "../widgets/fields.js";
import { lacking } from "../widgets/notices.js";
import { terms } from "../widgets/terms.js";
import { cueCard } from "./card.js";
import { isReliedOn } from "./effects.js";
import { recheckForm, recheckTable } from "./recheck.js";
import { backgroundCard, leakList, probeCard, probeTable } from "./whole.js";

export function findingsBody(context) {
  const head = tabs(context.evaluation, "Result");
  return onceFinished(context, "cues", head, (findings, shared) => {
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
        if (finding === background) return backgroundCard(background, swaps, evaluation);
        return cues.includes(finding) ? cueCard(finding, shared) : probeCard(finding, evaluation);
      }

      const cards = (found) => found.length > 0 && h("div.cues", {}, found.map(cardOf));
      const section = (title, body) => body && [h("h2.eyebrow", {}, title), body];
      const suspects = named(findings.suspects, [background, ...cues, ...probes]);
      const isNew = ({ id }) => !findings.recheck?.some((earlier) => earlier.id === id);
      const rest = [background, ...cues.filter(isNew)].filter((each) => each && !isReliedOn(each));
      const none =
        findings.tone === "inconclusive"
          ? "None is confirmed, but these images do not rule one out."
          : "None was found.";
      thumbnails.forget(lists);
      fill(
        lists,
        lacking("this discovery", params.class && !isKnown ? [`class “${params.class}”`] : []),
        section("Suspected shortcuts", cards(suspects) || h("p.empty", {}, none)),
        section("Leaks in the files", leaks.length > 0 && leakList(leaks)),
        section("Other cues that the model relies on", cards(named(findings.also_relied_on, cues))),
        section("Properties of the whole image", probes.length > 0 && probeTable(probes)),
        section("Tested, and not confirmed", cards(rest)),
      );
    }

    const tools = h(
      "section.card.stack",
      { "data-place": "findings" },
      terms("Cue", "Shortcut", "Control", "Flip", "Effect"),
      h(
        "div.row.ends",
        {},
        classes.size > 1 && field("Class", menu),
        recheckForm(context.catalog, evaluation, context.signal),
      ),
    );
    const rechecked = findings.recheck && recheckTable(findings, shared);
    const lead = [
      verdict(findings.tone, findings.verdict, h("p", {}, findings.summary)),
      STEPS.discover(evaluation, findings),
    ];
    return { lead, element: [rechecked, tools, lists], update };
  });
}

/** Those of `found` that the server's keys name, in the keys' order. */
function named(keys, found) {
  const isIt = (key) => (each) =>
    each?.id === key.id && (each.class_index ?? null) === key.class_index;
  return keys.flatMap((key) => found.find(isIt(key)) ?? []);
}

/** The names of the classes that have a finding, by their index as the address has it. */
function classesOf({ cues, probes }) {
  const all = [...cues, ...probes, ...probes.flatMap(({ mirror }) => mirror ?? [])];
  const labels = new Map(all.map((each) => [each.class_index, each.class]));
  const nameOf = classNamer([...labels.values()].map((label) => ({ label })));
  return new Map([...labels].map(([index, label]) => [String(index), nameOf(index, label)]));
}
