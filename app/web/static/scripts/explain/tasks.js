/** How the page differs with what a model's output means. */

import { counted, figure, inOwnUnits, percent } from "../lib/format.js";

const probability = ({ probability }) => percent(probability);
const value = ({ value }) => figure(value);
const amount = ({ value }) => inOwnUnits(value);

/** A volume's classes have no `share`. */
function extent({ area, share }) {
  if (area === 0) return "none";
  return share === null ? counted(Math.round(area), "voxel") : percent(share);
}

/**
 * `figure` puts a prediction's number into words, and `explained` does that for a map's target.
 * `measure` says what the figures are, and `terms` are the meanings of the task's own words.
 * `none` stands in place of the predictions when there are none, and `withoutPredictions` of the maps.
 */
const TASKS = {
  classification: {
    heading: "Predictions",
    noun: "class",
    measure: "Probability",
    figure: probability,
    explained: probability,
  },
  regression: {
    heading: "Outputs",
    noun: "output",
    measure: "Value",
    figure: amount,
    explained: amount,
  },
  embedding: {
    heading: "Likeness",
    measure: "Cosine",
    figure: value,
    explained: (target) => `cosine ${value(target)}`,
    terms: [["Cosine", "How alike the model finds the two, from −1 to 1."]],
    none: "There is nothing to compare it with yet.",
    withoutPredictions: "Give something to compare with above, and the maps show the likeness.",
  },
  segmentation: {
    heading: "Classes, by area",
    noun: "class",
    measure: "Share of the picture",
    figure: extent,
    terms: [["Logit", "The model’s raw score for a class at one pixel. Higher is surer."]],
    explained: (target, isTiled) =>
      `mean logit ${value(target)} ${isTiled ? "over its pixels" : "within the green line"}`,
  },
  detection: {
    heading: "Detections",
    measure: "Score",
    figure: probability,
    explained: probability,
    withoutPredictions: "The model detects nothing in this image, so there is no map.",
  },
};

/** The model's card says which fields it `asks`, and what kind of image it takes. */
export function taskOf(model) {
  const task = { name: model.task, terms: [], none: "None", ...TASKS[model.task] };
  if (takesVolumes(model) && model.task === "segmentation") task.measure = "Volume";
  return { ...task, asks: (field) => model.asks.includes(field) };
}

export const takesVolumes = ({ takes }) => takes === "scans" || takes === "clips";
