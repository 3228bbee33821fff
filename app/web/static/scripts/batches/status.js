/** An evaluation's status: following it, and putting it into words. */

import { h } from "../lib/dom.js";
import { count, counted, duration } from "../lib/format.js";
import { pause } from "../lib/tasks.js";
import { questionOf } from "./questions.js";

const POLL_SECONDS = 1;
const WITH_RESULT = ["audit", "discover", "whatif", "repair", "compare"];
const STAGES = {
  find: "Looking for things that recur in each class",
  search: "Searching every image for them",
  test: "Testing each one by pasting and removing it",
  probe: "Testing colour, sharpness and other properties of the whole image",
  background: "Swapping backgrounds between the classes",
  discover: "Searching the new model for cues",
  recheck: "Repeating any earlier trials",
  report: "Writing the report",
  repair: "Training a copy of the model, and judging it",
  pack: "Packing the maps",
};

export const isUnfinished = ({ status }) => status === "queued" || status === "running";

export const isOfClassifier = ({ task }) => task === "classification";

/** Whether it ends with a verdict, which has a view of its own beside the images. */
export const hasResult = ({ analysis }) => WITH_RESULT.includes(analysis);

export const badge = (word, state = word) => h("span.badge", { "data-state": state }, word);

/** A run "succeeds" whatever its verdict, and however many images fail. That word would mislead. */
export function statusBadge({ status, summary, progress, failed_images: failed }) {
  if (status !== "succeeded") return badge(status);
  if (failed === progress.total) return badge("every image failed", "failed");
  if (summary.length && summary.every((each) => each.count === 0))
    return badge("nothing scored", "failed");
  return failed ? badge(`done, ${count(failed)} failed`, "doubtful") : badge("done");
}

export function kindOf({ analysis, options, progress }) {
  const images = counted(progress.total, "image");
  if (analysis === "discover" && options.recheck) return `Recheck on ${images}`;
  if (analysis === "audit" && options.quick) return `Quick audit of ${images}`;
  return `${questionOf(analysis).noun} ${images}`;
}

export const modelsOf = ({ model, against }) =>
  against ? `${model} (new) against ${against.model} (old)` : model;

export const titleOf = (evaluation) => evaluation.name || kindOf(evaluation);

/** How far it has got, and what it is doing or waiting for. */
export function activityOf({ status, progress, waiting, options }) {
  const { done, total, stages, seconds_left: left } = progress;
  const images = `${count(done)} of ${counted(total, "image")} done`;
  if (!isUnfinished({ status })) return `${images}.`;
  if (waiting) return `${images}. ${waiting}`;
  if (status === "queued") return "Waiting for a worker to take it from the queue.";
  if (stages?.running) {
    const doing = STAGES[stages.running] ?? `At the ${stages.running} stage`;
    if (stages.step) return `${doing}: ${stages.step.about}.`;
    return stages.total > 1 ? `Step ${stages.done + 1} of ${stages.total}: ${doing}.` : `${doing}.`;
  }
  if (done === total) return `${images}. Summing up.`;
  if (done === 0) return "Measuring the first images, in turns with any other work on the device.";
  if (options.quick) return `${images}. It stops once the verdicts are decided.`;
  return left ? `${images}, about ${duration(left)} left.` : `${images}.`;
}

/** Calls `step` until it gives false, also through failures that may pass, such as a restart. */
export async function poll(step, onError, signal) {
  for (let goesOn = true; goesOn && !signal.aborted; await pause(POLL_SECONDS)) {
    try {
      goesOn = await step();
    } catch (error) {
      if (!signal.aborted) onError(error);
      goesOn = error.mayPass;
    }
  }
}

/** Calls `refresh` when the user comes back, who may have changed things somewhere else. */
export function onReturn(refresh, signal) {
  addEventListener("focus", () => refresh(), { signal });
}
