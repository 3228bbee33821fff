/** The image and the models, and all that follows from those alone. */

import { blob, json } from "../server/api.js";
import { evaluationPath, loadModel } from "../server/catalog.js";
import { addressOf, loadSide } from "./side.js";
import { taskOf } from "./tasks.js";
import { findUpload, storeUpload } from "./uploads.js";

export const samplePath = (name) => `static/samples/${encodeURIComponent(name)}`;

export const hasImage = (params) => Boolean(params.sample || params.upload || params.evaluation);

export const REFERENCE = ["reference_sample", "reference_upload"];

/** The address could be shown with another model. */
export class MissingModel extends Error {}

/** A second model or a reference that cannot be had is left out, and `complaints` says why. */
export async function loadSubject(catalog, params, signal) {
  const evaluation = params.evaluation
    ? await json(evaluationPath(params.evaluation), { signal })
    : null;
  const [image, model] = await Promise.all([
    loadImage(params, catalog, signal),
    params.model ? namedModel(params.model, signal) : modelOf(evaluation, catalog.models, signal),
  ]);
  const [task, complaints] = [taskOf(model), []];
  const orWithout = (what, parts, loading) =>
    loading.catch((error) => {
      if (error.mayPass) throw error;
      complaints.push({ text: `${what} is left out. ${error.message}`, parts });
      return null;
    });

  const both = await Promise.all([
    loadSide(image, model, signal),
    params.beside &&
      orWithout("The second model", ["beside"], secondSide(image, model, params.beside, signal)),
  ]);
  const sides = both.filter(Boolean);
  storeUpload(params.upload);
  const subject = { image, task, sides, evaluation, complaints, frame: sides[0].frame };
  const reference = await orWithout(
    "The reference",
    REFERENCE,
    loadReference(subject, params, catalog, signal),
  );
  return { ...subject, reference };
}

/** `path` is where the server has the file, if it does. */
async function loadImage({ sample, upload, evaluation, position, name }, catalog, signal) {
  if (upload) return { file: findUpload(upload, name), path: null };
  if (sample && !catalog.samples.includes(sample)) {
    throw new Error(`There is no sample named ${sample}. Choose another image.`);
  }
  if (!sample && !/^\d+$/.test(position)) {
    throw new Error("The address does not say which image of the batch to show.");
  }
  const path = sample ? samplePath(sample) : `${evaluationPath(evaluation)}/images/${position}`;
  return { file: new File([await blob(path, { signal })], sample ?? name ?? "image"), path };
}

function namedModel(name, signal) {
  return loadModel(name, signal).catch((error) => {
    throw error.status === 404
      ? new MissingModel(`This server has no model named ${name}.`)
      : error;
  });
}

/** By its identity, since a name may have passed to another model. */
async function modelOf(evaluation, served, signal) {
  const names = served.toSorted((a, b) => (b === evaluation.model) - (a === evaluation.model));
  for (const name of names) {
    const model = await loadModel(name, signal);
    if (model.identity === evaluation.identity) return model;
  }
  throw new MissingModel(
    `This batch’s model (${evaluation.model}, ${evaluation.sha256.slice(0, 12)}) is no longer ` +
      "served with the same weights, preprocessing and labels, so its maps cannot be drawn.",
  );
}

async function secondSide(image, first, name, signal) {
  const model = await namedModel(name, signal);
  if (model.name === first.name) throw new Error("It is the same as the first.");
  if (model.task !== first.task) {
    throw new Error(
      `The task of ${name} is ${model.task}, and that of ${first.name} is ${first.task}.`,
    );
  }
  return loadSide(image, model, signal);
}

/** Gives each side its own vector of the reference, and returns `{name, url, warnings}` or null. */
async function loadReference({ task, sides, evaluation }, params, catalog, signal) {
  const source = { sample: params.reference_sample, upload: params.reference_upload };
  if (!hasImage(source)) {
    // A batch keeps only the vector, which means nothing to another model.
    const vector = evaluation?.options.reference;
    if (!vector || evaluation.identity !== sides[0].model.identity) return null;
    await sides[0].compareWith({ vector, sha256: sides[0].model.sha256 });
    return { name: "the batch’s reference", url: null, warnings: [] };
  }
  if (!task.asks("reference")) throw new Error("Only an embedding has one.");
  const fields = { image: (await loadImage(source, catalog, signal)).file };
  const [preview, ...answers] = await Promise.all([
    sides[0].send("v1/preview", fields),
    ...sides.map((side) => side.post("v1/predict", fields)),
  ]);
  await Promise.all(sides.map((side, place) => side.compareWith(answers[place])));
  storeUpload(source.upload);
  const warnings = answers[0].warnings.filter((text) => !sides[0].model.warnings.includes(text));
  return { name: fields.image.name, url: await addressOf(preview), warnings };
}
