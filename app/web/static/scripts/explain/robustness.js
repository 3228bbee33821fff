/** Scoring how robust one map is. */

import { fill, h } from "../lib/dom.js";
import { figure } from "../lib/format.js";
import { successive, unlessAborted } from "../lib/tasks.js";
import { bar } from "../widgets/bar.js";
import { failure, loading, warnings } from "../widgets/notices.js";

export function robustnessBox(side, signal, onCalls) {
  const button = h("button", { type: "button", onclick: score }, "Score robustness");
  const result = h("div.stack", { "aria-live": "polite" });
  const element = h("div.robustness.stack", { tabindex: -1 }, button, result);
  const nextSignal = successive(signal);
  let [drawing, settings, fields] = [null, null, null];

  function show(question, next) {
    if (next === drawing && JSON.stringify(question.robustness) === JSON.stringify(settings))
      return;
    [drawing, settings, fields] = [next, question.robustness, null];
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
    element.focus();
    button.hidden = true;
    fill(result, loading("Adding noise and drawing again…"));
    unlessAborted(
      current,
      scored(current),
      (answer) => fill(result, outcome(answer, side.warnings)),
      (error) => {
        button.hidden = false;
        fill(result, failure(error));
      },
    );
  }

  async function scored(current) {
    const map = await drawing.map;
    current.throwIfAborted();
    const given = Object.entries(settings).map(([name, value]) => [name, String(value)]);
    fields = { ...Object.fromEntries(given), ...map.fields };
    // The score is of the map on screen, where the server would otherwise take another sign.
    if (side.model.scored_sign) fields.sign = map.answer.sign;
    onCalls();
    return side.post("v1/robustness", { images: side.image.file, ...fields }, current);
  }

  const calls = () => (fields ? [{ path: "v1/robustness", imageField: "images", fields }] : []);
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
