/** What is asked about the subject. It is read from the address, which is the only place for it. */

import { change } from "../lib/route.js";
import { isObject, jsonIf, REFERENCE } from "./address.js";
import { isBox } from "./erasing/boxes.js";
import { isMark, shapeOf } from "./erasing/marks.js";
import { LOSSES } from "./losses.js";
import { takesVolumes } from "./tasks.js";

const FIRST_METHODS = ["auto", "gradient"];
const TASK_FIELDS = ["target", "versus", "box", "detection"];
const [ERASING, SLICING] = [
  ["erase", "place", "unerased"],
  ["axis", "slice"],
];

/** The parts of the address that say what the subject is. */
export const IDENTITY = [
  ...["sample", "upload", "evaluation", "position", "name", "scored"],
  ...["model", "beside", "inputs", "tiles", ...REFERENCE],
];
const WHEREABOUTS = ["back", "at", "y", "lost"];

/**
 * Gives the fields of `usualQuestion` with the address's changes, and `marks`, `fill`, `place` (which
 * random place to erase for comparison) and `unerased` (whether the maps ignore the marks). `shape`
 * is the marks as boxes. `zoom`, `opacity`, and a volume's `axis` and `slice` say how the maps are
 * looked at. What cannot be read keeps its usual value, and gets one of the `complaints`,
 * each `{text, parts}` with the parts of the address that it is about.
 */
export function readQuestion(params, subject) {
  const [readers, complaints] = [readersFor(subject), []];
  const given = {
    erase: [],
    fill: "mean",
    place: 0,
    unerased: false,
    zoom: 1,
    opacity: 100,
    axis: null,
    slice: null,
    ...usualQuestion(params, subject),
  };
  for (const [name, text] of Object.entries(params)) {
    if (IDENTITY.includes(name) || WHEREABOUTS.includes(name)) continue;
    const [read, wanted, refusalOf] = readers.get(name) ?? [() => null, "a setting of this view"];
    const value = read(text);
    if (value !== null) given[name] = value;
    else {
      const part = shortened(`${name}=${text}`);
      const reason = refusalOf?.(text) ?? `It is not ${wanted}.`;
      complaints.push({ text: `In the address, ${part} is ignored. ${reason}`, parts: [name] });
    }
  }
  const losses = [...LOSSES].filter(([name]) => params.lost?.split(",").includes(name));
  if (losses.length) {
    complaints.push({ text: losses.map(([, text]) => text).join(" "), parts: ["lost"] });
  }
  const { erase: marks, ...question } = given;
  const shape = shapeOf(marks, subject.frame);
  const outside = marks.filter(
    (mark) => Array.isArray(mark) && !shapeOf([mark], subject.frame).length,
  );
  for (const box of outside.slice(0, 1)) {
    complaints.push({ text: `The box ${box.join(", ")} covers no pixel of this image.` });
  }
  return { ...question, marks, shape, complaints };
}

/**
 * For each part of the address: a function from its text to its value or null, what it takes, and
 * perhaps a function that gives the server's reason for a null.
 */
function readersFor({ task, frame, isTiled, classes, sides: [{ model, predictions }] }) {
  const oneClass = `known as one ${task.noun} of ${model.name}`;
  const ofClass = [classes.indexOf, oneClass, classes.refusalOf];
  const areMarks = (marks) => Array.isArray(marks) && marks.every((mark) => isMark(mark, frame));
  const readers = {
    target: ofClass,
    versus: ofClass,
    box: [jsonIf(isBox), "a box"],
    detection: [
      jsonIf((place) => isCount(place) && place < predictions.length),
      "a detection in this image",
    ],
    seed: [(text) => text],
    robustness: [jsonIf(isObject), "a whole set of settings"],
    maps: [(text) => jsonIf(areMaps)(text)?.map(mapOf) ?? null, "a whole list of methods"],
    erase: [jsonIf(areMarks), "a whole list of boxes and strokes on this image"],
    fill: [(text) => text],
    place: [jsonIf(isCount), "a whole number"],
    unerased: [jsonIf((value) => typeof value === "boolean"), "true or false"],
    zoom: [jsonIf(isBetween(1, 1000)), "a number from 1 up"],
    opacity: [jsonIf(isBetween(0, 100)), "a number from 0 to 100"],
    axis: [jsonIf((axis) => [0, 1, 2].includes(axis)), "0, 1 or 2"],
    slice: [jsonIf(isCount), "a whole number"],
  };
  const unusable = [
    ...TASK_FIELDS.filter((name) => !task.asks(name)),
    ...(takesVolumes(model) ? ERASING : SLICING),
    ...(isTiled ? [...ERASING, "box"] : []),
  ];
  return new Map(Object.entries(readers).filter(([name]) => !unusable.includes(name)));
}

/**
 * Without changes: what the batch measured, or else quick maps of the prediction. Each of `maps` is
 * `{method, params, sign}`, and a field that the task lacks is null. So is a class that the server
 * has yet to choose: a segmenter's, which depends on the region, and that of a map in tiles.
 */
export function usualQuestion(params, { evaluation, task, isTiled, classes, sides }) {
  const [{ model, predictions }] = sides;
  const isItsModel = evaluation?.identity === model.identity;
  const { versus, box, detection } = isItsModel ? evaluation.options : {};
  const scored = isItsModel && params.scored ? classes.indexOf(params.scored) : null;
  const predicted = task.name === "segmentation" || isTiled ? null : (predictions[0]?.index ?? 0);
  const methods = evaluation?.methods.length ? evaluation.methods : FIRST_METHODS;
  const isScored = evaluation && evaluation.analysis !== "maps";
  const sign = evaluation?.sign ?? (isScored ? model.scored_sign : null);
  return {
    target: task.asks("target") ? (scored ?? predicted) : null,
    versus: versus == null ? null : classes.indexOf(versus),
    box: box ?? null,
    detection: task.asks("detection") ? (detection ?? 0) : null,
    seed: evaluation?.seed ?? "0",
    robustness: evaluation?.params.robustness ?? {},
    maps: methods.map((method) => mapOf({ method, params: evaluation?.params[method], sign })),
  };
}

export function ask(changes) {
  const asText = (value) => (value && typeof value === "object" ? JSON.stringify(value) : value);
  change(Object.fromEntries(Object.entries(changes).map(([name, value]) => [name, asText(value)])));
}

/** Choosing the class on the other side of "and not" swaps the two. */
export function askWhy(target, question) {
  ask({ target, versus: target === question.versus ? question.target : question.versus });
}

export const mapOf = ({ method, params, sign }) => ({
  method,
  params: params ?? {},
  sign: sign ?? null,
});

const isCount = (value) => Number.isSafeInteger(value) && value >= 0;
const isBetween = (low, high) => (value) => Number.isFinite(value) && low <= value && value <= high;
const isMap = (map) => typeof map?.method === "string" && isObject(map.params ?? {});
const areMaps = (maps) => Array.isArray(maps) && maps.every(isMap);
const shortened = (text) => (text.length > 60 ? `${text.slice(0, 60)}…` : text);
