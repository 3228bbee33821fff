/** For an image from a labelled batch: its true class, and for a mistake the way to its cause. */

import { mistakeSteps } from "../batches/region.js";
import { fill, h } from "../lib/dom.js";
import { current } from "../lib/route.js";
import { unlessAborted } from "../lib/tasks.js";
import { json } from "../server/api.js";
import { evaluationPath } from "../server/catalog.js";
import { failure } from "../widgets/notices.js";
import { ask } from "./question.js";

/** `onCues` gets the cues that a discovery found in a mistaken image. */
export function truthLine({ evaluation, task, sides: [{ model, predictions }] }, signal, onCues) {
  if (!evaluation || task.name !== "classification") return null;
  const element = h("div.row.true-class", { tabindex: -1 });

  function done({ images: [image = {}] }) {
    const { truth = null, truth_label: label } = image;
    fill(element);
    if (truth === null) return;
    const predicted = predictions[0]?.index;
    // The index is the batch's model's, and may mean another class to any other.
    const isMistake = evaluation.identity === model.identity && predicted !== truth;
    if (isMistake) onCues(image.cues);
    const onclick = () => ask({ target: predicted, versus: truth });
    fill(
      element,
      h("span", {}, "True class: ", h("b.name", {}, label ?? `#${truth}`)),
      isMistake && h("button", { type: "button", onclick }, "Why not that?"),
      isMistake && mistakeSteps(evaluation, image),
    );
  }

  const path = `${evaluationPath(evaluation.id)}/images?position=${current().params.position}`;
  const failed = (error) => fill(element, failure(error, load));
  const load = () => unlessAborted(signal, json(path, { signal }), done, failed);
  load();
  return element;
}
