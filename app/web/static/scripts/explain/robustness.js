/** Scoring how robust one map is. */

import { fill, h } from "../lib/dom.js";
import { figure } from "../lib/format.js";
import { successive, unlessAborted } from "../lib/tasks.js";
import { json } from "../server/api.js";
import { bar } from "../widgets/bar.js";
import { failure, loading, warnings } from "../widgets/notices.js";
import { robustnessFields } from "./question.js";

export function robustnessBox(subject, signal, onCalls) {
  const button = h("button", { type: "button", onclick: score }, "Score robustness");
  const result = h("div.stack", { "aria-live": "polite" });
  const element = h("div.robustness.stack", { tabindex: -1 }, button, result);
  const nextSignal = successive(signal);
  let [fields, isAsked] = [null, false];

  function show(question, map) {
    const next = robustnessFields(subject, question, map);
    if (JSON.stringify(next) === JSON.stringify(fields)) return;
    [fields, isAsked] = [next, false];
    nextSignal();
    // The benchmark has no `versus`, and its score for the target alone is another map's.
    button.disabled = question.versus !== null;
    button.hidden = false;
    fill(
      result,
      button.disabled && h("small", {}, "It is scored for one class. Clear “and not” first."),
    );
  }

  function score() {
    const current = nextSignal();
    isAsked = true;
    onCalls();
    element.focus();
    button.hidden = true;
    fill(result, loading("Adding noise and drawing again…"));
    unlessAborted(
      current,
      json("v1/robustness", { fields: { images: subject.image.file, ...fields }, signal: current }),
      (answer) => fill(result, outcome(answer, subject.warnings)),
      (error) => {
        button.hidden = false;
        fill(result, failure(error));
      },
    );
  }

  const calls = () => (isAsked ? [{ path: "v1/robustness", imageField: "images", fields }] : []);
  return { element, show, calls, close: nextSignal };
}

function outcome({ results: [result], settings }, known) {
  if (result.score === null) return failure(new Error(`No robustness score: ${result.error}`));
  return [
    h("p.score", {}, "Robustness ", h("b", {}, figure(result.score)), bar(result.score)),
    h(
      "small",
      {},
      "1 means that noise does not move the map. ",
      `Max-sensitivity ${figure(result.max_sensitivity)} at radius ${settings.radius}; `,
      `${result.accepted} of ${settings.num_perturbations} draws accepted.`,
    ),
    warnings(result.warnings.filter((text) => !known.includes(text))),
  ];
}
