/** What the server offers. */

import { json } from "./api.js";

export const loadModelNames = async (signal) => (await json("v1/models", { signal })).models;

/**
 * `methods`, `benchmarks` and `analyses` are maps by name. The `known` catalog serves again unless a
 * restart has brought other models.
 */
export async function loadCatalog(signal, known = null) {
  // This goes first, since it may ask for the key.
  const { models, allowed_urls: allowedUrls = [] } = await json("v1/models", { signal });
  if (JSON.stringify(models) === JSON.stringify(known?.models)) return { ...known, allowedUrls };
  const lists = ["v1/methods", "v1/benchmarks", "v1/analyses"];
  const paths = [...lists, "static/samples.json", "static/file-kinds.json"];
  const [{ methods }, { benchmarks }, { analyses }, samples, fileKinds] = await Promise.all(
    paths.map((path) => json(path, { signal })),
  );
  return {
    models,
    allowedUrls,
    samples,
    fileKinds,
    methods: byName(methods),
    benchmarks: byName(benchmarks),
    analyses: byName(analyses),
  };
}

/** Never kept, since a restart may have put other weights and labels under the name. */
export function loadModel(name, signal) {
  return json(`v1/models/${encodeURIComponent(name)}`, { signal });
}

/** The analyses by name, each with its `refusal` of this model, and the models to set it `against`. */
export async function loadAnalysesFor(model, signal) {
  return byName((await json(`v1/analyses?${new URLSearchParams({ model })}`, { signal })).analyses);
}

/**
 * The model's reasons for refusing some of a `list`: "analyses", "benchmarks" or "methods". For the
 * last the server runs the model, so no view waits for it. If this fails, nothing is ruled out.
 */
export async function loadRefusals(list, model, signal) {
  const path = `v1/${list}?${new URLSearchParams({ model })}`;
  const answer = await json(path, { signal }).catch(() => ({ [list]: [] }));
  const refused = answer[list].filter(({ refusal }) => refusal);
  return new Map(refused.map(({ name, refusal }) => [name, refusal]));
}

export const evaluationPath = (id) => `v1/evaluations/${encodeURIComponent(id)}`;

/** Labels can repeat or look like numbers, so a class always travels as its index. */
export const classField = (index) => (index === null ? null : `index:${index}`);

/** A class's label, with its index where another class has the same label. */
export function nameOf(labels, index) {
  const label = labels[index];
  if (label === undefined) return `#${index}`;
  return labels.indexOf(label) === labels.lastIndexOf(label) ? label : `${label} #${index}`;
}

/** What a text means to a model: `{index, refusal}`, of which one is null. */
export function findClass({ name }, text, signal) {
  const query = new URLSearchParams({ text });
  return json(`v1/models/${encodeURIComponent(name)}/class?${query}`, { signal });
}

/** One model's class in another, or null. Unless all their labels agree, it needs a unique one. */
export function sameClass(from, index, to) {
  if (from === to || JSON.stringify(from.labels) === JSON.stringify(to.labels)) return index;
  const label = from.labels[index];
  const isUnique = ({ labels }) => labels.filter((each) => each === label).length === 1;
  return isUnique(from) && isUnique(to) ? to.labels.indexOf(label) : null;
}

/** A name without what a search should ignore. */
export function folded(text) {
  return text.normalize("NFD").replace(/\p{M}/gu, "").replaceAll("_", " ").toLowerCase().trim();
}

/** Values to propose for parameters whose schema cannot list them. */
export function suggestionsFor(catalog, model) {
  return { layer: model.layers.usable, method: [...catalog.methods.keys()] };
}

const byName = (entries) => new Map(entries.map((entry) => [entry.name, entry]));
