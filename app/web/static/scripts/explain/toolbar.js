/** "Why this, and not that", and the controls that all maps share. */

import { h } from "../lib/dom.js";
import { classPicker } from "../widgets/class-picker.js";
import { field } from "../widgets/fields.js";
import { ask, askWhy } from "./question.js";

export function toolbar({ model, predictions }, grid) {
  let question;
  const among = { labels: model.labels, first: predictions.map(({ index }) => index) };
  const target = classPicker({
    label: "Why",
    placeholder: "Search the classes",
    onPick: (index) => askWhy(index ?? predictions[0].index, question),
    ...among,
  });
  const versus = classPicker({
    label: "and not",
    placeholder: "Another class (optional)",
    onPick: (index) => ask({ versus: index }),
    ...among,
  });
  const swap = h(
    "button.swap",
    { type: "button", "aria-label": "Swap the classes", title: "Swap the classes" },
    "⇄",
  );
  swap.addEventListener("click", () => askWhy(question.versus, question));

  const slider = h("input", {
    type: "range",
    min: 0,
    max: 100,
    step: 5,
    value: 100,
    oninput: fade,
  });
  function fade() {
    grid.element.style.setProperty("--opacity", slider.valueAsNumber / 100);
  }
  fade();

  const add = h("button", { type: "button", onclick: grid.add }, "Add a method");
  return {
    element: h(
      "section.card.toolbar",
      { "aria-label": "Question" },
      h("div.classes", {}, target.element, swap, versus.element),
      h("div.shared", {}, field("Map opacity", slider), add),
    ),
    show(next) {
      question = next;
      target.show(question.target);
      versus.show(question.versus, question.target);
      swap.disabled = question.versus === null;
    },
  };
}
