/** Choosing what a new batch is to find out. */

import { h } from "../../lib/dom.js";
import { disclosure } from "../../widgets/fields.js";
import { questionOf, QUESTIONS } from "../questions.js";

/** `element` has the main questions, and `others` the server's other analyses. */
export function questionList(analyses, onChoice) {
  const radios = new Map();

  function option(name) {
    const { title, about } = questionOf(name, analyses.get(name).summary);
    const radio = h("input", { type: "radio", name: "kind", onchange: () => onChoice(name) });
    radios.set(name, radio);
    return h("label.chip", {}, radio, h("span", {}, h("b", {}, title), " ", h("small", {}, about)));
  }

  const group = (label, names) =>
    h("div.kinds", { role: "radiogroup", "aria-label": label }, names.map(option));
  const rest = [...analyses.keys()].filter((name) => !QUESTIONS.has(name));
  const element = group("Question", [...QUESTIONS.keys()]);
  const others = disclosure("Other analyses", group("Other analyses", rest));
  return { element, others, show: (kind) => (radios.get(kind).checked = true) };
}
