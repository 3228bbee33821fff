/** Labelled controls. */

import { fill, h, uniqueId } from "../lib/dom.js";
import { onSettled } from "./commit.js";

export function field(label, control, hint) {
  control.id ||= uniqueId();
  const about = hint && h("small", { id: uniqueId() }, hint);
  if (about) control.setAttribute("aria-describedby", about.id);
  return h("div.field", {}, h("label", { for: control.id }, label), control, about || null);
}

/** `options` are values, or `[value, text]`. */
export function select(options, value, attributes = {}) {
  const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  const element = h(
    "select",
    attributes,
    pairs.map(([v, text]) => h("option", { value: v }, text)),
  );
  element.value = value;
  return element;
}

/** Gives a menu other options, and keeps its choice if that is among them. */
export function offer(menu, values) {
  const [offered, chosen] = [[...menu.options].map((option) => option.value), menu.value];
  if (JSON.stringify(offered) === JSON.stringify(values)) return; // It may be open just now.
  fill(
    menu,
    values.map((value) => h("option", { value, selected: value === chosen }, value)),
  );
}

export function modelField(models, value, onChange) {
  return field("Model", onSettled(select(models, value, { "data-key": "model" }), onChange));
}

/** A button, with the hidden input that opens the browser's dialog for it. */
export function fileButton(selector, label, onFiles, attributes = {}) {
  const input = h("input", { type: "file", hidden: true, onchange, ...attributes });

  function onchange() {
    if (input.files.length) onFiles([...input.files]);
    input.value = ""; // Or choosing the same file again would go unnoticed.
  }

  return [h(selector, { type: "button", onclick: () => input.click() }, label), input];
}

/** A labelled file input whose file can be taken out again, which a browser's own does not allow. */
export function fileField(label, hint) {
  const input = h("input", { type: "file", onchange: () => (remove.hidden = !input.files.length) });
  const attributes = { type: "button", hidden: true, onclick: () => (put(), input.focus()) };
  const remove = h("button.quiet", attributes, "Remove");
  const element = field(label, input, hint);
  input.after(remove);
  element.classList.add("file-field");

  function put(file) {
    const transfer = new DataTransfer();
    if (file) transfer.items.add(file);
    input.files = transfer.files;
    input.dispatchEvent(new Event("change", { bubbles: true }));
  }

  return { element, control: input, put, read: () => input.files[0] ?? null };
}

export function disclosure(summary, ...children) {
  return h("details", {}, h("summary", {}, summary), h("div.stack", {}, children));
}
