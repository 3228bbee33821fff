/** A question as the API's fields, for one of the models. */

import { classField, nameOf, sameClass } from "../server/catalog.js";
import { matchField } from "./detections.js";

/** What the question asks about does not exist for this model, or in the erased picture. */
export class Absent extends Error {}

export const erasureOf = (shape, fill) =>
  shape.length ? { erase: JSON.stringify(shape), fill } : {};

export const boxField = (box) => (box ? { box: JSON.stringify(box) } : {});

export const mapErasure = ({ unerased, shape, fill }) => (unerased ? {} : erasureOf(shape, fill));

/** It changes whenever the map's fields would. */
export function mapKey(question, map) {
  const { target, versus, box, detection, seed, axis } = question;
  return JSON.stringify([target, versus, box, detection, seed, axis, mapErasure(question), map]);
}

/** The question, with the server's own choice of class where a segmenter's is left open. */
export async function settled({ task, sides: [first] }, question) {
  if (!task.asks("target") || question.target !== null) return question;
  return { ...question, target: await first.defaultTarget(question.box) };
}

export const methodFields = ({ method, params, sign }) => ({
  method,
  params: Object.keys(params).length ? JSON.stringify(params) : null,
  sign,
});

export async function mapFields(subject, side, question, map) {
  const [{ task }, [first], erasure] = [subject, subject.sides, mapErasure(question)];
  if (task.asks("reference") && !side.predictions.length) {
    throw new Absent("Choose a reference image, for this model to see it too.");
  }
  const target = classFor(side, first, (await settled(subject, question)).target);
  if (task.name === "segmentation" && !question.box) await checkPredicted(side, target, erasure);
  return {
    model: side.model.name,
    ...methodFields(map),
    target: classField(target),
    versus: classField(classFor(side, first, question.versus)),
    box: question.box && JSON.stringify(question.box),
    detection: await detectionFor(side, first, question.detection, erasure),
    ...side.given,
    seed: question.seed,
    ...erasure,
  };
}

function classFor({ model }, first, index) {
  if (index === null) return null;
  const own = sameClass(first.model, index, model);
  if (own === null)
    throw new Absent(`${model.name} has no “${nameOf(first.model.labels, index)}”.`);
  return own;
}

/** Without a region, a segmenter's class is explained on its own pixels, and may have none. */
async function checkPredicted(side, target, erasure) {
  if ((await side.predict(erasure)).some(({ index }) => index === target)) return;
  const name = nameOf(side.model.labels, target);
  const advice = side.model.asks.includes("box") ? " Pick a region to explain it there." : "";
  throw new Absent(`No pixel is predicted as “${name}”.${advice}`);
}

/** The API counts within the picture that it is given, where the order may be another. */
async function detectionFor(side, first, place, erasure) {
  if (place === null) return null;
  if (place >= first.predictions.length) throw new Absent(`There is no detection ${place}.`);
  const found = await side.predict({ ...erasure, ...matchField(first.predictions) });
  const [asked, own] = [first.predictions[place], found.find(({ match }) => match === place)];
  const where = erasure.erase ? " in the erased picture" : "";
  if (!own) throw new Absent(`${side.model.name} does not find ${asked.name}${where}.`);
  return own.place;
}
