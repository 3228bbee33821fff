/** Ticking methods or benchmarks, and giving the ticked ones their parameters. */

import { fill, h } from "../../lib/dom.js";
import { disclosure } from "../../widgets/fields.js";
import { paramsForm } from "../../widgets/params.js";

/** `values` are parameters to fill in, by entry. `options` are those of `paramsForm`. */
export function choices({ title, hint, entries, ticked = [], values = {}, ...options }) {
  const parts = [...entries.values()].map(({ name, summary, params, needs_boxes: needsBoxes }) => {
    const box = h("input", { type: "checkbox", checked: ticked.includes(name), onchange: refresh });
    const about = needsBoxes ? `${summary} It needs boxes.` : summary;
    const form = paramsForm(params, options);
    form.show(values[name] ?? {});
    const hasParams = Object.keys(params.properties).length > 0;
    const settings = h(
      "div",
      { role: "group", "aria-label": `About ${name}` },
      h("small", {}, h("b", {}, name), ": ", about),
      hasParams && disclosure("Parameters", form.element),
    );
    return { name, box, form, settings, chip: h("label.chip", { title: about }, box, name) };
  });
  const settings = h("div.ticked");
  const chosen = () => parts.filter(({ box }) => box.checked);

  function refresh() {
    fill(
      settings,
      chosen().map((part) => part.settings),
    );
  }

  refresh();
  const chips = h(
    "div.row",
    {},
    parts.map(({ chip }) => chip),
  );
  return {
    element: h(
      "fieldset.stack",
      {},
      h("legend", {}, title),
      hint && h("small", {}, hint),
      chips,
      settings,
    ),
    names: () => chosen().map(({ name }) => name),
    params: () => Object.fromEntries(chosen().map(({ name, form }) => [name, form.read()])),
  };
}
