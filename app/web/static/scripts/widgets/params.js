/** Controls for parameters or options, made from their JSON Schema. */

import { h, uniqueId } from "../lib/dom.js";
import { onSettled } from "./commit.js";
import { field, fileField, select } from "./fields.js";

/**
 * An empty control leaves its parameter to the server. Nothing is checked here: what does not fit
 * is sent as typed and refused with a reason, so that no map stands beside a value that it ignored.
 */
export function paramsForm(schema, { suggestions = {}, showsDefaults = true, onChange } = {}) {
  const parts = Object.entries(schema.properties).map(([name, about]) => {
    const kinds = about.anyOf ?? [about];
    const fallback = showsDefaults && about.default !== null ? toText(about.default) : "automatic";
    if (kinds[0].format === "binary")
      return { name, about, kinds, ...fileField(name, about.description) };
    const { control, list } = controlFor(kinds, fallback, suggestions[name]);
    onSettled(control, () => onChange?.(read()));
    const element = field(name, control, [about.description, rangeOf(kinds)].join(" ").trim());
    if (list) element.append(list);
    return { name, about, kinds, control, element };
  });

  function read() {
    const given = parts.filter(({ control }) => control.value.trim());
    return Object.fromEntries(
      given.map((p) => [p.name, fromText(p.control.value.trim(), p.kinds)]),
    );
  }

  /** The same as the fields of a form: each text as it was typed, or a file. */
  function fields() {
    return Object.fromEntries(
      parts.map(({ name, control }) => [name, control.files?.[0] ?? control.value]),
    );
  }

  /** Hides these options, unless they have been filled in, and shows all others. */
  function hide(names) {
    for (const { name, control, element } of parts)
      element.hidden = names.includes(name) && !control.value;
  }

  function show(values) {
    for (const { name, about, control } of parts) {
      const isAutomatic = !(name in values) || (values[name] === null && about.default === null);
      control.value = isAutomatic ? "" : toText(values[name]);
    }
  }

  return {
    element: h(
      "div.params",
      {},
      parts.map((part) => part.element),
    ),
    read,
    fields,
    show,
    hide,
  };
}

function controlFor(kinds, fallback, suggested = []) {
  const words = kinds.flatMap(
    (kind) => kind.enum ?? (kind.type === "boolean" ? ["true", "false"] : []),
  );
  if (kinds.length === 1 && words.length) {
    return { control: select([["", `default (${fallback})`], ...words], "") };
  }
  const options = (words.length ? words : suggested).map((value) =>
    h("option", { value: toText(value) }),
  );
  const list = options.length ? h("datalist", { id: uniqueId() }, options) : null;
  const control = h("input", {
    placeholder: fallback,
    list: list?.id,
    autocomplete: "off",
    autocapitalize: "off",
    spellcheck: "false",
  });
  return { control, list };
}

function rangeOf(kinds) {
  const bounded = kinds.find((kind) => "maximum" in kind);
  if (!bounded) return "";
  const { minimum, exclusiveMinimum, maximum } = bounded;
  if (minimum !== undefined) return `From ${minimum} to ${maximum}.`;
  return exclusiveMinimum === undefined
    ? `Up to ${maximum}.`
    : `Above ${exclusiveMinimum}, up to ${maximum}.`;
}

function toText(value) {
  return typeof value === "string" && value ? value : JSON.stringify(value);
}

/** The schema decides how text is read: a layer may well be named `3`. */
function fromText(text, kinds) {
  const takes = (type) => kinds.some((kind) => kind.type === type);
  if ((takes("number") || takes("integer")) && Number.isFinite(Number(text))) return Number(text);
  try {
    const value = JSON.parse(text);
    const type = value === null ? "null" : Array.isArray(value) ? "array" : typeof value;
    return type !== "number" && takes(type) ? value : text;
  } catch {
    return text;
  }
}
