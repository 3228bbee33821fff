/** Repeating a discovery's trials on another model, and what came of that. */

import { LONGEST_NAME } from "../batches/renaming.js";
import { onReturn, titleOf } from "../batches/status.js";
import { fill, h, uniqueId } from "../lib/dom.js";
import { wholePercent as percent } from "../lib/format.js";
import { go, link } from "../lib/route.js";
import { successive, unlessAborted } from "../lib/tasks.js";
import { json, request, unreachable } from "../server/api.js";
import { evaluationPath, loadModelNames, loadRefusals } from "../server/catalog.js";
import { field, offer, select } from "../widgets/fields.js";
import { action, failure } from "../widgets/notices.js";
import { scrollingTable } from "../widgets/table.js";
import { crops } from "./card.js";
import { effectOf, isReliedOn, verdictBadge } from "./effects.js";

const MOST_CROPS = 2;
const MOST_CLASSES = 10;
const wasReliedOn = (cue) => cue.verdict_before === "relied_on";

/** The batch's own model is offered too, since its files may have been replaced by a retraining. */
export function recheckForm({ models }, evaluation, signal) {
  const menu = select([], "", { onchange: () => (key = uniqueId()) });
  const [errors, nextSignal] = [h("div"), successive(signal)];
  let key = uniqueId();

  function showModels(names) {
    const isOwn = (name) => name === evaluation.model;
    offer(menu, [...names.filter((name) => !isOwn(name)), ...names.filter(isOwn)]);
  }

  async function thoseThatSuit(names) {
    const refusals = await Promise.all(names.map((name) => loadRefusals("analyses", name, signal)));
    return names.filter((_, place) => !refusals[place].has("discover"));
  }

  /** A retrained model is served by a restart, often while this view stays open. */
  function refresh(names = loadModelNames(signal)) {
    const failed = (error) => fill(errors, failure(error, refresh));
    fill(errors);
    unlessAborted(nextSignal(), names.then(thoseThatSuit), showModels, failed);
  }

  refresh(Promise.resolve(models));
  onReturn(refresh, signal);

  async function start() {
    if (!menu.value) throw new Error("Choose a model that discovery suits, once one is served.");
    const found = await request(`${evaluationPath(evaluation.id)}/discovery.json`, { signal });
    const recheck = await found.text().catch(unreachable);
    // By their names, since a retraining may have reordered the classes.
    const only = JSON.parse(recheck).plan.only?.map((label) => `label:${label}`);
    const fields = {
      analysis: "discover",
      name: [...`${titleOf(evaluation)}, on ${menu.value}`].slice(0, LONGEST_NAME).join(""),
      source: evaluation.id,
      model: menu.value,
      seed: evaluation.options.seed,
      only: only && JSON.stringify(only),
      recheck,
    };
    const headers = { "Idempotency-Key": key };
    const { id } = await json("v1/evaluations", { fields, headers, signal });
    go(link(`/batches/${id}`));
  }

  const controls = [field("Retrained it? Test again on", menu), action("Recheck", start, errors)];
  return [h("div.row.ends", {}, controls), errors];
}

export function recheckTable(findings, shared) {
  const { source } = shared.evaluation;
  const headings = ["Cue", "Examples", "Verdict now", "Test", "Before", "Now", "Difference"];
  const ordered = findings.recheck.toSorted((a, b) => wasReliedOn(b) - wasReliedOn(a));
  const suspects = findings.earlier.filter((each) => each.suspected);
  const about =
    "The same trials on the same images. An effect is the margin with the cue less the margin " +
    "without it. These ids mean what they did in the earlier run.";
  return h(
    "section.card.stack.recheck",
    { "data-place": "recheck" },
    h(
      "header",
      {},
      h("h2", {}, "The earlier findings, on this model"),
      source && h("a", { href: link(`/batches/${source}`) }, "The earlier batch"),
    ),
    suspects.map((each) => h("p.sentence", {}, standing(each), " ", each.sentence)),
    findings.accuracy_before && findings.accuracy && accuracies(findings),
    h("p.soft", {}, ordered.length ? about : "The earlier run had no cues."),
    ordered.length > 0 &&
      scrollingTable(
        "The earlier cues",
        headings,
        ordered.flatMap((cue) => rows(cue, shared)),
      ),
  );
}

/** A cue of which only a trace is left has no effect to speak of, whatever its verdict. */
const standing = ({ verdict, no_effect: isGone, suspected }) =>
  verdictBadge(isGone ? "no_effect" : verdict, suspected);

/** Overall, and for the classes that fell most. */
function accuracies({ accuracy_before: before, accuracy: now }) {
  const earlier = new Map(before.classes.map((each) => [each.class, each.accuracy]));
  const classes = now.classes
    .filter((each) => earlier.has(each.class))
    .map((each) => ({ name: each.class, then: earlier.get(each.class), now: each.accuracy }))
    .toSorted((a, b) => a.now - a.then - (b.now - b.then));
  const all = { name: "Accuracy", then: before.accuracy, now: now.accuracy };
  const entry = (each) =>
    h(
      "div",
      {},
      h("dt.name", {}, each.name),
      h("dd", {}, `${percent(each.then)} → ${percent(each.now)}`),
    );
  return h("dl.accuracies", {}, [all, ...classes.slice(0, MOST_CLASSES)].map(entry));
}

function rows(cue, shared) {
  const both = { rowspan: 2 };
  const effects = (kind) =>
    [cue.before, cue.now, cue.difference].map((each) => h("td", {}, effectOf(each[kind])));
  const was = h("small", {}, `was ${cue.verdict_before.replace("_", " ")}`);
  // A cue also becomes unconfirmed when its effect only grows noisier.
  const isDoubtful = wasReliedOn(cue) && !isReliedOn(cue) && !cue.no_effect;
  const doubt =
    isDoubtful && h("small.remark", { title: cue.no_effect_reason }, "not shown to be gone");
  return [
    h(
      "tr",
      {},
      h("th", { ...both, scope: "rowgroup" }, cue.id, h("small.name", {}, cue.class)),
      h("td", both, crops({ ...cue, examples: cue.examples.slice(0, MOST_CROPS) }, shared)),
      h("td", { ...both, title: cue.reason }, standing(cue), was, doubt),
      h("td", {}, "Pasted"),
      effects("paste"),
    ),
    h("tr.more", {}, h("td", {}, "Removed"), effects("removal")),
  ];
}
