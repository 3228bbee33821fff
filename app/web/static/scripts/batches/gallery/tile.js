/** One image in the gallery. */

import { h } from "../../lib/dom.js";
import { capitalised, figure, inOwnUnits, percent } from "../../lib/format.js";
import { cueLink } from "../next.js";
import { imageLink } from "../returning.js";

// A quick audit stops measuring a method once its verdict is decided.
const NOT_MEASURED = { score: null, error: null, warnings: [] };

/** The lines that say what the model answered, by its task. `named` names a side's class. */
const ANSWERS = {
  classification: ({ truth, predicted, target, probability }, named, mapMethod) => [
    line("b", named("predicted"), probability, percent),
    truth === predicted && h("small.truth", {}, "✓ Correct"),
    ![null, predicted].includes(truth) && remark("small.truth.wrong", `✗ True: ${named("truth")}`),
    mapMethod &&
      ![null, predicted].includes(target) &&
      remark("small", `Map of ${named("target")}`),
  ],
  detection: ({ value }, named) => line("b", named("target"), value, percent),
  segmentation: ({ value }, named) => [
    line("b", named("target"), null),
    line("small", "mean logit", value),
  ],
  embedding: ({ value }) => line("b", "cosine", value),
  regression: ({ value }, named) => line("b", named("target"), value, inOwnUnits),
};

export const isMeasured = ({ predicted, target }) => predicted !== null || target !== null;

/** `mapMethod` is the map to lay over the photo, if any. `nameOf` names a class. */
export function tile(image, { evaluation, cue, mapMethod, thumbnails, nameOf }) {
  const { position, name, truth, predicted, target, box } = image;
  const [result = NOT_MEASURED] = image.results;
  const isMistake = truth !== null && predicted !== null && truth !== predicted;
  const [culprit] = isMistake && !cue ? image.cues : [];
  const outlined = box ?? culprit?.box;
  const named = (side) => nameOf(image[side], image[`${side}_label`]);

  const pictures = isMeasured(image)
    ? [
        thumbnails.picture("img.photo", position, outlined ? { box: outlined } : {}),
        mapMethod && !culprit && thumbnails.picture("img.map", position, { method: mapMethod }),
      ]
    : h("small.fault", {}, result.error);
  const lines = [
    isMeasured(image) && ANSWERS[evaluation.task](image, named, mapMethod),
    image.change && changeOf(image),
    result.score !== null && line("small", result.benchmark, result.score),
    image.strength !== null && line("small", "strength", image.strength),
    isMeasured(image) && result.error && remark("small.fault", result.error),
    result.warnings.length > 0 && remark("small.remark", result.warnings.join(" · ")),
    h("small.file.name", { title: name }, h("bdi", {}, name)),
  ];
  const place = `image-${position}`;
  const card = imageLink(
    isMistake ? "a.tile.mistake" : "a.tile",
    evaluation,
    { position, name, box, target: cue?.class_index ?? target },
    { "data-key": place, "data-place": place },
    h("span.picture", {}, pictures),
    h("span.lines", {}, lines),
  );
  return h(
    "li",
    {},
    card,
    culprit && cueLink(evaluation, culprit.id, `It has the cue ${culprit.id}`),
  );
}

/** What became of its answer under a what-if's change, or what a comparison's old model said. */
function changeOf({ change, predicted_label: now, after_label: after, old_predicted_label: old }) {
  if (change === "flipped")
    return remark(
      "small.change.wrong",
      after === now ? "Another label flips" : `Flips to ${after}`,
    );
  const tone = { fixed: ".right", broken: ".wrong" }[change] ?? "";
  return remark(`small.change${tone}`, `${capitalised(change)}: was ${old}`);
}

function line(selector, text, number, format = figure) {
  const shown = number !== null && h("span.number", {}, format(number));
  return h(`${selector}.line`, {}, h("span.name", { title: text }, text), " ", shown);
}

const remark = (selector, text) => h(`${selector}.clipped`, { title: text }, text);
