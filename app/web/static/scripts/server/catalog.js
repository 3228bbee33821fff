/** What the server offers. */

import { json } from "./api.js";

/** `methods` and `benchmarks` are maps by name. */
export async function loadCatalog(signal) {
  const { models } = await json("v1/models", { signal }); // First, since it may ask for the key.
  const [{ methods }, { benchmarks }, samples] = await Promise.all(
    ["v1/methods", "v1/benchmarks", "static/samples.json"].map((path) => json(path, { signal })),
  );
  return { models, samples, methods: byName(methods), benchmarks: byName(benchmarks) };
}

/** Never kept, since a restart may have put other weights and labels under the name. */
export function loadModel(name, signal) {
  return json(`v1/models/${encodeURIComponent(name)}`, { signal });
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

/** Values to propose for parameters whose schema cannot list them. */
export function suggestionsFor(catalog, model) {
  return { layer: model.layers.usable, method: [...catalog.methods.keys()] };
}

const byName = (entries) => new Map(entries.map((entry) => [entry.name, entry]));
