/** One method: its controls, and each model's map of the current question. */

import { fill, h } from "../lib/dom.js";
import { suggestionsFor } from "../server/catalog.js";
import { onSettled } from "../widgets/commit.js";
import { disclosure, field, select } from "../widgets/fields.js";
import { paramsForm } from "../widgets/params.js";
import { mapOf } from "./question.js";

/**
 * `figure` makes one model's map. Without `onRemove`, the panel stays. The context's `refusals` is
 * a promise of why the model refuses some methods.
 */
export function panel(context, { figure, onChange, onRemove }) {
  const { catalog, subject, refusals } = context;
  const chooser = select([...catalog.methods.keys()], "", { "aria-label": "Method" });
  onSettled(chooser, (method) => method !== map.method && onChange(mapOf({ method })));
  refusals.then((reasons) => setAside(chooser, reasons, subject.sides[0].model));
  const remove = h("button.quiet", { type: "button", onclick: () => onRemove() }, "✕");
  const [summary, controls] = [h("p.summary"), h("div.stack")];
  const figures = subject.sides.map((side) => figure(context, side));
  const element = h(
    "article.card.panel",
    {},
    h("header", {}, chooser, onRemove && remove),
    summary,
    h(
      "div.figures",
      {},
      figures.map((each, place) => [
        figures.length > 1 && h("h3.name", {}, subject.sides[place].model.name),
        each.element,
      ]),
    ),
    disclosure("Parameters", controls),
  );
  let map, showControls;

  function show(question, next, isFirst) {
    const previous = map?.method;
    map = next;
    if (map.method !== previous) setMethod(catalog.methods.get(map.method));
    showControls();
    for (const each of figures) each.show(question, map, isFirst);
  }

  /** `method` is undefined if the address names one that this server lacks. */
  function setMethod(method) {
    chooser.value = element.ariaLabel = map.method;
    remove.ariaLabel = remove.title = `Remove ${map.method}`;
    fill(summary, method?.summary);
    const params = paramsForm(method?.params ?? { properties: {} }, {
      suggestions: suggestionsFor(catalog, subject.sides[0].model),
      onChange: (values) => onChange({ ...map, params: values }),
    });
    const sign = select([["", "automatic"], ...(method?.signs ?? [])], "");
    onSettled(sign, (value) => onChange({ ...map, sign: value || null }));
    params.element.append(field("sign", sign, "How the channels become one map."));
    fill(controls, params.element, method?.paper && h("small", {}, method.paper));
    showControls = () => {
      params.show(map.params);
      sign.value = map.sign ?? "";
    };
  }

  function close() {
    for (const each of figures) each.close();
    element.remove();
  }

  const calls = () => figures.flatMap((each) => each.calls());
  return { element, show, calls, close, focus: () => chooser.focus() };
}

/** Moves the refused methods to the menu's end, where they cannot be chosen. */
function setAside(menu, reasons, model) {
  const chosen = menu.value;
  const refused = [...menu.options].filter(({ value }) => reasons.has(value));
  if (!refused.length) return;
  for (const option of refused) option.title = reasons.get(option.value);
  menu.append(h("optgroup", { label: `Not for ${model.name}`, disabled: true }, refused));
  menu.value = chosen;
}
