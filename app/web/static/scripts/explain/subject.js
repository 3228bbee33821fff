/** The image and the model, and all that follows from those two alone. */

import { loadedImage, toDataUrl } from "../lib/data.js";
import { blob, json } from "../server/api.js";
import { evaluationPath, loadModel } from "../server/catalog.js";
import { findUpload } from "./uploads.js";

export const samplePath = (name) => `static/samples/${encodeURIComponent(name)}`;

export const hasImage = (params) => Boolean(params.sample || params.upload || params.evaluation);

export async function loadSubject(catalog, params, signal) {
  const evaluation = params.evaluation
    ? await json(evaluationPath(params.evaluation), { signal })
    : null;
  const [image, model] = await Promise.all([
    loadImage(params, signal),
    evaluation && !params.model
      ? modelOf(evaluation, catalog.models, signal)
      : loadModel(params.model ?? catalog.models[0], signal),
  ]);
  const fields = { image: image.file, model: model.name };
  const [preview, { predictions, warnings }] = await Promise.all([
    blob("v1/preview", { fields, signal }).then(toDataUrl).then(loadedImage),
    json("v1/predict", { fields, signal }),
  ]);
  return { image, model, evaluation, preview, predictions, warnings };
}

/** `path` is where the server has the file, if it does. */
async function loadImage({ sample, upload, evaluation, position, name }, signal) {
  if (upload) return { file: findUpload(upload), path: null };
  const path = sample
    ? samplePath(sample)
    : `${evaluationPath(evaluation)}/images/${Number(position)}`;
  return { file: new File([await blob(path, { signal })], sample ?? name ?? "image"), path };
}

/** By its identity, since a name may have passed to another model. */
async function modelOf(evaluation, served, signal) {
  const names = served.toSorted((a, b) => (b === evaluation.model) - (a === evaluation.model));
  for (const name of names) {
    const model = await loadModel(name, signal);
    if (model.identity === evaluation.identity) return model;
  }
  throw new Error(
    `This batch’s model (${evaluation.model}, ${evaluation.sha256.slice(0, 12)}) is no longer ` +
      "served with the same weights, preprocessing and labels, so its maps cannot be drawn.",
  );
}
