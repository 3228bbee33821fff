/** Which images the gallery shows: read from the address, and turned into the API's query. */

import { h } from "../../lib/dom.js";
import { go, linkWith } from "../../lib/route.js";
import { isOfClassifier } from "../status.js";

export const PAGE = 60;
const MOST_PASSES_UNASKED = 100; // A costlier map takes seconds, and a screen holds dozens.

/** Every benchmark scores higher for better, errors such as infidelity included. */
export const ORDERS = new Map([
  ["clearest", { title: "Clearest first", sort: "strength", descending: true }],
  ["faintest", { title: "Faintest first", sort: "strength" }],
  ["worst", { title: "Worst score", sort: "score" }],
  ["best", { title: "Best score", sort: "score", descending: true }],
  ["upload", { title: "As uploaded", sort: "position" }],
  ["name", { title: "By name", sort: "name" }],
  ["sure", { title: "Most confident", sort: "probability", descending: true }],
  ["unsure", { title: "Least confident", sort: "probability" }],
  ["highest", { title: "Highest value", sort: "value", descending: true }],
  ["lowest", { title: "Lowest value", sort: "value" }],
]);

export const SUBSETS = new Map([
  ["mistakes", { title: "Mistakes", needsLabels: true }],
  ["correct", { title: "Correct", needsLabels: true }],
  ["unlabelled", { title: "Unlabelled", needsLabels: true }],
  ["changed", { title: "With a changed answer", analyses: ["whatif", "compare"] }],
  ["fixed", { title: "Fixed", needsLabels: true, analyses: ["compare"] }],
  ["broken", { title: "Broken", needsLabels: true, analyses: ["compare"] }],
  ["failed", { title: "Failed or unscored" }],
  ["warned", { title: "With a warning" }],
]);

/** The part of an address that opens it at the images, which on a phone are far down. */
export const AT_GALLERY = { at: "gallery", y: 12 };

export const NO_FILTERS = { only: null, truth: null, predicted: null, search: null, page: null };

/** An audit's controls and first gate are not in its plan, and show only in its summary. */
export function scoresOf({ methods, benchmarks, summary }) {
  const scored = benchmarks.length ? summary : [];
  return {
    methods: [...new Set([...methods, ...scored.map((each) => each.method)])],
    benchmarks: [...new Set([...benchmarks, ...scored.map((each) => each.benchmark)])],
  };
}

/** Where the address asks for what the batch lacks, the default stands in and `ignored` says so. */
export function readSelection(params, { evaluation, catalog, cue }) {
  const { methods, benchmarks } = scoresOf(evaluation);
  const ignored = [];

  function read(name, isUsable, fallback = null) {
    if (!params[name]) return fallback;
    if (isUsable(params[name])) return params[name];
    ignored.push(`${name} “${params[name]}”`);
    return fallback;
  }

  const oneOf = (name, values, fallback = values[0]) =>
    read(name, (text) => values.includes(text), fallback);
  const whole = (name, pattern) => {
    const text = read(name, (each) => pattern.test(each));
    return text && Number(text);
  };
  const hasClasses = isOfClassifier(evaluation);
  const lacks = {
    score: !benchmarks.length,
    strength: !cue,
    probability: !hasClasses,
    value: hasClasses,
  };
  const orders = [...ORDERS.keys()].filter((name) => !lacks[ORDERS.get(name).sort]);
  const method = oneOf("method", methods);
  const mapMethod = mapMethodOf(evaluation, method, cue);
  const isCheap = (catalog.methods.get(mapMethod)?.passes ?? 0) <= MOST_PASSES_UNASKED;
  const isStored = evaluation.analysis === "maps" && evaluation.status === "succeeded";
  const maps = oneOf("maps", ["on", "off"], isCheap || isStored ? "on" : "off");
  return {
    method,
    benchmark: oneOf("benchmark", benchmarks),
    order: oneOf("order", orders),
    orders,
    only: oneOf("only", [...SUBSETS.keys()], null),
    truth: whole("truth", /^\d{1,9}$/),
    predicted: whole("predicted", /^\d{1,9}$/),
    search: params.search ?? "",
    page: whole("page", /^[1-9]\d{0,6}$/) ?? 1,
    cue: cue?.id,
    mapMethod,
    showsMaps: mapMethod !== null && maps === "on",
    isCostly: !isCheap && !isStored,
    ignored,
  };
}

/** A cue's images show its box instead, and an audit's controls have no maps to draw. */
function mapMethodOf({ methods }, method, cue) {
  if (cue) return null;
  if (!methods.length) return "auto";
  return methods.includes(method) ? method : null;
}

export function queryOf({ only, truth, predicted, search, cue, method, benchmark, order }, more) {
  const { sort, descending } = ORDERS.get(order);
  const fields = { only, truth, predicted, search, cue, method, benchmark, sort, descending };
  const given = Object.entries({ ...fields, ...more }).filter(([, v]) => v != null && v !== "");
  return new URLSearchParams(given);
}

/** A link that changes the selection, and brings the images into view. */
export function galleryLink(changes, attributes, ...children) {
  const refresh = () => (element.href = linkWith(changes));

  function onclick(event) {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(linkWith(changes));
    revealGallery();
  }

  const element = h("a", { ...attributes, onclick, onpointerdown: refresh }, children);
  refresh();
  return element;
}

export function revealGallery() {
  const gallery = document.querySelector(".gallery");
  const { top } = gallery.getBoundingClientRect();
  if (top < 0 || top > 0.6 * innerHeight) gallery.scrollIntoView();
}

/** A class's label, with its index where another of the batch's classes has the same label. */
export function classNamer(classes) {
  const uses = new Map();
  for (const { label } of classes) uses.set(label, (uses.get(label) ?? 0) + 1);
  return (index, label) => {
    if (label === null) return `#${index}`;
    return uses.get(label) > 1 ? `${label} #${index}` : label;
  };
}
