/** Setting a model's further inputs. */

import { fill, h } from "../../lib/dom.js";
import { counted } from "../../lib/format.js";
import { field } from "../../widgets/fields.js";
import { action } from "../../widgets/notices.js";
import { chooseButton } from "../choosing.js";
import { ask } from "../question.js";
import { inputsField, loadInputs, valueText } from "./values.js";

/** Gives null if no model on screen has any. */
export function inputsForm({ sides, inputs }, signal) {
  const wanted = new Map(sides.flatMap(({ model }) => Object.entries(model.inputs ?? {})));
  if (!wanted.size) return null;
  const given = new Map(Object.entries(inputs));
  const errors = h("div");
  const button = action("Apply", apply, errors, { "data-key": "apply" });
  const controls = [...wanted].map(([name, about]) => ({
    name,
    ...(about.is_view ? viewControl : valueControl)(name, about, given.get(name), submit),
  }));

  function submit() {
    button.click();
  }

  /** The server sees the values first, so that a mistake can be mended where it was typed. */
  async function apply() {
    const entries = controls.map(({ name, read }) => [name, read()]).filter(([, value]) => value);
    const values = Object.fromEntries(entries);
    const loaded = await loadInputs(values);
    const check = (side) => side.post("v1/predict", { inputs: inputsField(loaded, side.model) });
    await Promise.all(sides.map(check));
    signal.throwIfAborted();
    ask({ inputs: entries.length ? values : null });
  }

  return h(
    "section.card.stack.inputs",
    { "aria-label": "Further inputs" },
    h("header", {}, h("h2.eyebrow", {}, "Further inputs"), button),
    h(
      "div.params",
      {},
      controls.map((each) => each.element),
    ),
    h("small", {}, "The model takes these beside the image. An empty box is its default."),
    errors,
  );
}

function valueControl(name, about, value, submit) {
  const input = h("input", {
    value: valueText(value ?? ""),
    placeholder: valueText(about.default),
    autocomplete: "off",
    "data-key": `input ${name}`,
    onkeydown: ({ key }) => key === "Enter" && submit(),
  });
  return { element: field(name, input, hintFor(about)), read: () => input.value.trim() };
}

function hintFor({ shape, kind, categories }) {
  const amount = counted(
    shape.reduce((size, side) => size * side, 1),
    "number",
  );
  if (categories) return `${amount}, 0 to ${categories - 1}`;
  return amount + { float: "", integer: ", whole", boolean: ", 0 or 1" }[kind];
}

function viewControl(name, about, value, submit) {
  let chosen = value?.upload && { upload: value.upload, name: value.name };
  const shown = h("small.name", {}, chosen?.name ?? "An image");

  function choose(source) {
    chosen = source;
    fill(shown, chosen.name);
    submit();
  }

  const element = h(
    "div.field",
    { role: "group", "aria-label": name },
    h("span.name", {}, name),
    chooseButton("button", "Choose…", choose),
    shown,
  );
  return { element, read: () => chosen };
}
