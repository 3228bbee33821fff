/** What a new batch asks about each image, and its optional fields. */

import { fill, h } from "../../lib/dom.js";
import { field, fileField, select } from "../../widgets/fields.js";
import { LONGEST_NAME } from "../renaming.js";
import { classChoice } from "./classes.js";

/** The analyses' options that have their controls here. */
export const EXTRAS = ["target", "only", "reference", "text", "inputs", "sign", "seed"];

/** What may be explained, by the model's task. A detector's batch explains each best detection. */
const TARGETS = {
  classification: [
    ["", "Each image’s prediction"],
    ["truth", "Each image’s true label"],
    ["class", "One class"],
  ],
  segmentation: [
    ["", "Each image’s commonest class"],
    ["class", "One class"],
  ],
  regression: [
    ["", "The first output"],
    ["class", "Another output"],
  ],
};

/** `essentials` are the fields that stand above Start, and `element` has the rest. */
export function extrasForm(catalog, preset) {
  const files = {
    labels: fileField("Labels", "A CSV or JSON table. Folders named after classes need none."),
    boxes: fileField("Boxes", "A table, COCO, or a zip of Pascal VOC, YOLO or PNG masks."),
    holdout: fileField(
      "Images to judge it on",
      "Optional: an archive of other images. With none, a few of those above are held out.",
    ),
    inputs: fileField(
      "Further inputs",
      "A table with a column for each, unless the labels’ has them.",
    ),
    reference: fileField("Reference", "The image that each one is compared with."),
  };
  const signs = new Set([...catalog.methods.values()].flatMap((method) => method.signs));
  const controls = {
    name: h("input", { maxlength: LONGEST_NAME, autocomplete: "off" }),
    columns: h("input", { placeholder: "image=id,label=dx" }),
    sign: select([["", "Each method’s own"], ...signs], signs.has(preset.sign) ? preset.sign : ""),
    seed: h("input", { inputmode: "numeric" }),
    text: h("input", { autocomplete: "off" }),
  };
  const target = select([], "", { onchange: draw });
  const one = classChoice({ placeholder: "Search" });
  const searched = classChoice({ placeholder: "The largest", many: true });
  const fields = {
    name: field("Name", controls.name, "To know the batch by."),
    labels: files.labels.element,
    boxes: files.boxes.element,
    columns: field("Columns", controls.columns, "Only for a table that can be read in two ways."),
    target: field("Class to explain", target),
    one: one.element,
    only: searched.element,
    sign: field("Sign", controls.sign, "Whether a map also shows what speaks against the class."),
    seed: field("Seed", controls.seed, "Fixes every random choice."),
  };
  const essentials = {
    holdout: files.holdout.element,
    inputs: files.inputs.element,
    reference: files.reference.element,
    text: field("Or a text", controls.text, "For a model of images and texts, such as CLIP."),
  };
  const all = { ...fields, ...essentials };
  let [kind, options, task, hasInputs] = [null, {}, null, false];

  function draw() {
    const hasTarget = "target" in options && task in TARGETS;
    const shown = {
      labels: task === "classification",
      holdout: kind === "repair",
      inputs: hasInputs,
      target: hasTarget,
      one: hasTarget && target.value === "class",
      only: options.only,
      sign: options.sign,
      seed: options.seed,
      reference: options.reference && task === "embedding",
      text: options.text && task === "embedding",
    };
    for (const name in shown) all[name].hidden = !shown[name];
  }

  function showModel(card) {
    const wanted = target.value;
    [task, hasInputs] = [card.task, Boolean(card.inputs)];
    fill(
      target,
      (TARGETS[task] ?? []).map(([value, text]) =>
        h("option", { value, selected: value === wanted }, text),
      ),
    );
    one.showModel(card, task === "regression" ? "Output" : "Class");
    searched.showModel(card, "Classes to search");
    draw();
  }

  function showKind(next) {
    [kind, options] = [next, catalog.analyses.get(next).options.properties];
    controls.seed.placeholder = options.seed?.default ?? "";
    draw();
  }

  async function readTarget(signal) {
    if (target.value !== "class") return target.value;
    const [chosen] = await one.read(signal);
    if (!chosen) throw new Error("Choose the class to explain.");
    return chosen;
  }

  async function read(signal) {
    const readers = {
      target: () => readTarget(signal),
      only: async () => (await searched.read(signal)).join(),
    };
    for (const name in files) readers[name] = files[name].read;
    for (const name in controls) readers[name] = () => controls[name].value;
    const shown = Object.keys(readers).filter((name) => !all[name].hidden);
    const entry = async (name) => [name, await readers[name]()];
    return Object.fromEntries(await Promise.all(shown.map(entry)));
  }

  return {
    element: h("div.params.wide", {}, Object.values(fields)),
    essentials: h("div.params.wide", {}, Object.values(essentials)),
    showKind,
    showModel,
    read,
  };
}
