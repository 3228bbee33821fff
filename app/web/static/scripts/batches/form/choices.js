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
    return { name, about, box, form, settings, chip: h("label.chip", {}, box, name) };
  });
  const settings = h("div.ticked");
  const chosen = () => parts.filter(({ box }) => box.checked);
  let refusals = new Map();

  /** One that was ticked for another model stays so, with the reason, until the user unticks it. */
  function refresh() {
    for (const { name, about, box, chip } of parts) {
      box.disabled = refusals.has(name) && !box.checked;
      chip.title = refusals.get(name) ?? about;
    }
    const refusal = (name) =>
      refusals.has(name) && h("p.notice.warning", {}, `${name}: ${refusals.get(name)}`);
    fill(
      settings,
      chosen().map((part) => [refusal(part.name), part.settings]),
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
    showRefusals(next) {
      refusals = next;
      refresh();
    },
    names: () => chosen().map(({ name }) => name),
    params: () => Object.fromEntries(chosen().map(({ name, form }) => [name, form.read()])),
  };
}
