/** What to do next. Each step is a link to the form, which it fills in. */

import { h } from "../lib/dom.js";
import { link } from "../lib/route.js";
import { questionOf } from "./questions.js";

/** A new batch of this kind, on the same images and model unless `more` says otherwise. */
export const onSameImages = ({ id, model }, kind, more = {}) =>
  link("/batches", { kind, source: id, model, ...more });

/** The same, about one of this batch's findings. */
export const aboutFinding = (evaluation, kind, finding, more = {}) =>
  onSameImages(evaluation, kind, { from: evaluation.id, finding, ...more });

export const step = (title, href) => h("a.button", { href }, title);

/** The step that asks one of the form's questions about the same images, if the model suits it. */
export const askAgain = (evaluation, kind) =>
  !evaluation.refused.has(kind) && step(questionOf(kind).title, onSameImages(evaluation, kind));

export const repairStep = (evaluation, finding) =>
  !evaluation.refused.has("repair") &&
  step("Repair the model", aboutFinding(evaluation, "repair", finding));

/** The first step is the likeliest, and stands out. */
export function nextSteps(...steps) {
  const given = steps.flat().filter(Boolean);
  given[0]?.classList.add("primary");
  return h("div.row.steps", { role: "group", "aria-label": "Next" }, h("b", {}, "Next"), given);
}

/** The steps for a finding that the model relies on, which they call by `name`. */
export const findingSteps = (evaluation, id, name = "it") => [
  step(`Test ${name} on every image`, aboutFinding(evaluation, "whatif", id)),
  repairStep(evaluation, id),
];

/** A link to one of a discovery's cues, with all of the images that have it. */
export const cueLink = (evaluation, id, ...children) =>
  h("a", { href: link(`/batches/${evaluation.id}/cues/${id}`) }, children);
