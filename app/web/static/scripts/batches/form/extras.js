/** What a new batch asks about each image, and its optional fields. */

import { fill, h } from "../../lib/dom.js";
import { classField } from "../../server/catalog.js";
import { disclosure, field, select } from "../../widgets/fields.js";
import { classList, oneClass } from "./classes.js";

/** The analyses' options that have their controls here. */
export const EXTRAS = ["target", "only", "reference", "sign", "seed"];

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

export function extrasForm(catalog) {
  const [labels, boxes, reference] = [1, 2, 3].map(() => h("input", { type: "file" }));
  const target = select([], "", { onchange: draw });
  const signs = new Set([...catalog.methods.values()].flatMap((method) => method.signs));
  const sign = select([["", "Each method’s own"], ...signs], "");
  const seed = h("input", { inputmode: "numeric" });
  const columns = h("input", { placeholder: "image=id,label=dx" });
  const picked = h("div");
  const fields = {
    labels: field(
      "Labels",
      labels,
      "A CSV or JSON table. Class folders, or a table among the images, need none.",
    ),
    boxes: field("Boxes", boxes, "A table, COCO, or a zip of Pascal VOC, YOLO or PNG masks."),
    columns: field("Columns", columns, "Only for a table that can be read in two ways."),
    target: field("Class to explain", target),
    picked,
    sign: field("Sign", sign),
    seed: field("Seed", seed),
  };
  const referenceField = field("Reference", reference, "The image that each one is compared with.");
  let [options, task, one, searched] = [{}, null, null, null];

  function draw() {
    fields.labels.hidden = task !== "classification";
    fields.target.hidden = !(options.target && task in TARGETS);
    fields.sign.hidden = !options.sign;
    fields.seed.hidden = !options.seed;
    referenceField.hidden = !(options.reference && task === "embedding");
    const picksOne = !fields.target.hidden && target.value === "class";
    fill(picked, options.only && searched?.element, picksOne && one.element);
  }

  function question() {
    if (!referenceField.hidden)
      return { reference: needed(reference.files[0], "a reference image") };
    if (fields.target.hidden) return {};
    if (target.value !== "class") return { target: target.value };
    return { target: classField(needed(one.read(), "the class to explain")) };
  }

  /** Another model has other classes, so an index would silently mean something else. */
  function showModel(card) {
    const wanted = target.value;
    task = card?.task;
    fill(
      target,
      (TARGETS[task] ?? []).map(([value, text]) =>
        h("option", { value, selected: value === wanted }, text),
      ),
    );
    one = card && oneClass(task === "regression" ? "Output" : "Class", card);
    searched = card && classList("Classes to search", "The largest", card);
    draw();
  }

  function showKind(kind) {
    options = catalog.analyses.get(kind).options.properties;
    seed.placeholder = options.seed?.default ?? "";
    draw();
  }

  const read = () => ({
    labels: fields.labels.hidden ? null : labels.files[0],
    boxes: boxes.files[0],
    columns: columns.value,
    sign: options.sign && sign.value,
    seed: options.seed && seed.value,
    only: options.only && searched.read().map(classField).join(),
    ...question(),
  });
  const grid = h("div.params.wide", {}, Object.values(fields));
  const element = disclosure("Labels, boxes, class and seed", grid);
  return { element, reference: referenceField, showKind, showModel, read };
}

function needed(value, what) {
  if (value == null) throw new Error(`Choose ${what}.`);
  return value;
}
