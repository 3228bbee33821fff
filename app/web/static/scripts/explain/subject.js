/** The image and the models, and all that follows from those alone. */

import { blob, json } from "../server/api.js";
import { evaluationPath, loadModel } from "../server/catalog.js";
import { REFERENCE } from "./address.js";
import { callsAbout } from "./calls.js";
import { addressClasses } from "./classes.js";
import { batchInputs, inputsField, inputsIn, inputsOf, loadInputs } from "./inputs/values.js";
import { addressOf, loadSide } from "./side.js";
import { taskOf } from "./tasks.js";
import { findUpload, storeUpload } from "./uploads.js";

export const samplePath = (name) => `static/samples/${encodeURIComponent(name)}`;

export const hasImage = (params) => Boolean(params.sample || params.upload || params.evaluation);

/** The address could be shown with another model. */
export class MissingModel extends Error {}

/**
 * A second model, a reference or further inputs that cannot be had are left out, and `complaints`
 * says why. With `isTiled` the model has not been run yet, so the one side has no predictions.
 */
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

  const isItsModel = evaluation?.identity === model.identity;
  const classes = addressClasses(model, signal);
  const ofBatch = isItsModel ? [params.scored, evaluation.options.versus] : [];
  await classes.load([params.target, params.versus, ...ofBatch]);
  const common = { image, task, evaluation, classes, complaints };

  if (params.tiles ? params.tiles === "true" : isItsModel && evaluation.options.tiles) {
    if (model.tiles.size) {
      storeUpload(params.upload);
      const side = { model, predictions: [], warnings: [], ...callsAbout(image, model, signal) };
      return { ...common, isTiled: true, inputs: {}, sides: [side], frame: [0, 0, 0, 0] };
    }
    complaints.push({ text: `Tiles are left out. ${model.tiles.refusal}.`, parts: ["tiles"] });
  }

  const inputsPath = evaluation && model.inputs && !params.inputs && `${image.path}/inputs`;
  const inputs =
    (await orWithout(
      "Each further input",
      ["inputs"],
      checkedInputs(params, inputsPath, image, model, signal),
    )) ?? {};
  const both = await Promise.all([
    loadSide(image, model, inputs, signal),
    params.beside &&
      orWithout(
        "The second model",
        ["beside"],
        secondSide(image, model, params.beside, inputs, signal),
      ),
  ]);
  const sides = both.filter(Boolean);
  const taken = new Set(
    sides.flatMap((side) => inputsOf(inputs, side.model)).map(([name]) => name),
  );
  for (const name of Object.keys(inputs).filter((each) => !taken.has(each))) {
    complaints.push({
      text: `The input ${name} is left out: ${model.name} has none of that name.`,
    });
  }
  storeUpload(params.upload);
  const subject = { ...common, inputs, inputsPath, sides, frame: sides[0].frame };
  const reference = await orWithout(
    params.text ? "The text" : "The reference",
    REFERENCE,
    loadReference(subject, params, catalog, signal),
  );
  return { ...subject, reference };
}

/** The address's further inputs, or else those at a batch's `path`, once the server has taken them. */
async function checkedInputs(params, path, image, model, signal) {
  if (!params.inputs && !path) return {};
  const inputs = await loadInputs(path ? await batchInputs(path, signal) : inputsIn(params));
  if (!path && !Object.keys(inputs).length)
    throw new Error("The address has no whole set of them.");
  await callsAbout(image, model, signal).post("v1/predict", { inputs: inputsField(inputs, model) });
  return inputs;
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

async function secondSide(image, first, name, inputs, signal) {
  const model = await namedModel(name, signal);
  if (model.name === first.name) throw new Error("It is the same as the first.");
  if (model.task !== first.task) {
    throw new Error(
      `The task of ${name} is ${model.task}, and that of ${first.name} is ${first.task}.`,
    );
  }
  return loadSide(image, model, inputs, signal);
}

const vectorField = ({ vector, sha256 }) => ({ reference: JSON.stringify({ vector, sha256 }) });

/** Tells each side what to compare with, and returns `{name, text, url, warnings}` or null. */
async function loadReference({ task, sides, evaluation }, params, catalog, signal) {
  const { reference_sample: sample, reference_upload: upload, reference_name: name } = params;
  const source = { sample, upload, name };
  const text = params.text ?? (!hasImage(source) && task.asks("text") && evaluation?.options.text);
  if (text) {
    await sides[0].compareWith({ text });
    // A second model that reads no text says so in place of its maps.
    const readers = sides.slice(1).filter(({ model }) => model.asks.includes("text"));
    await Promise.all(readers.map((side) => side.compareWith({ text })));
    return { name: `“${text}”`, text, warnings: [] };
  }
  if (!hasImage(source)) {
    // A batch keeps only the vector, which means nothing to another model.
    const vector = evaluation?.options.reference;
    if (!vector || evaluation.identity !== sides[0].model.identity) return null;
    await sides[0].compareWith(vectorField({ vector, sha256: sides[0].model.sha256 }));
    return { name: "the batch’s reference", warnings: [] };
  }
  if (!task.asks("reference")) throw new Error("Only an embedding has one.");
  const fields = { image: (await loadImage(source, catalog, signal)).file };
  const [preview, ...answers] = await Promise.all([
    sides[0].send("v1/preview", fields),
    ...sides.map((side) => side.post("v1/predict", fields)),
  ]);
  await Promise.all(sides.map((side, place) => side.compareWith(vectorField(answers[place]))));
  storeUpload(source.upload);
  const warnings = answers[0].warnings.filter((text) => !sides[0].model.warnings.includes(text));
  return { name: fields.image.name, url: await addressOf(preview), warnings };
}
