/** What to explain, in the terms of the model's task, and the controls that all maps share. */

import { h } from "../lib/dom.js";
import { current, record } from "../lib/route.js";
import { classPicker } from "../widgets/class-picker.js";
import { onSettled } from "../widgets/commit.js";
import { field, select } from "../widgets/fields.js";
import { warnings } from "../widgets/notices.js";
import { chooseButton, sampleButtons } from "./choosing.js";
import { ask, askWhy } from "./question.js";

const CONTROLS = {
  target: targetControl,
  versus: versusControl,
  box: regionControl,
  detection: detectionControl,
  reference: referenceControl,
};

/** `regionTool` is the button that lets the pen pick a segmenter's region. */
export function questionBar(subject, { samples, regionTool }) {
  const applies = (name) => subject.task.asks(name) && (name !== "box" || regionTool);
  const controls = Object.keys(CONTROLS)
    .filter(applies)
    .map((name) => CONTROLS[name]({ ...subject, samples, regionTool }));
  return {
    element: h(
      "section.question",
      { "aria-label": "Question" },
      controls.map((each) => each.element),
    ),
    show: (question) => controls.forEach((each) => each.show?.(question)),
  };
}

/** The address keeps the opacity and the zoom. The zoom's slider is in doublings. */
export function viewBar({ setOpacity, setZoom, add, doublings = 3 }) {
  const range = (attributes) => h("input", { type: "range", ...attributes });
  const opacity = range({ min: 0, max: 100, step: 5, oninput: apply, onchange: keep });
  const zoom = range({ min: 0, max: doublings, step: 0.25, oninput: apply, onchange: keep });
  const factor = () => Number((2 ** zoom.valueAsNumber).toFixed(2));

  function apply() {
    zoom.ariaValueText = `${factor()} times`;
    setOpacity(opacity.valueAsNumber / 100);
    setZoom(factor());
  }

  function keep() {
    record({
      opacity: opacity.value === "100" ? null : opacity.value,
      zoom: factor() > 1 ? factor() : null,
    });
  }

  return {
    element: h(
      "div.shared",
      { hidden: !setZoom },
      field("Map opacity", opacity),
      field("Zoom", zoom),
      add && h("button", { type: "button", onclick: () => add() }, "Add a method"),
    ),
    show(question) {
      [opacity.value, zoom.value] = [question.opacity, Math.log2(question.zoom)];
      if (setZoom) apply();
    },
  };
}

function classesOf({ model: { labels, aliases }, predictions }) {
  return { labels, aliases, first: predictions.map(({ index }) => index) };
}

function targetControl({ task, sides: [side] }) {
  let question;

  /** An emptied box goes back to the model's own answer. */
  function onPick(index) {
    if (index === null && task.name === "segmentation") ask({ target: null });
    else askWhy(index ?? side.predictions[0]?.index ?? null, question);
  }

  const picker = classPicker({
    label: "Why",
    placeholder: `Search for ${task.noun === "class" ? "a class" : "an output"}`,
    noun: task.noun,
    onPick,
    ...classesOf(side),
  });
  return { element: picker.element, show: (next) => picker.show((question = next).target) };
}

function versusControl({ sides: [side] }) {
  let question;
  const picker = classPicker({
    label: "and not",
    placeholder: "Another class (optional)",
    onPick: (index) => ask({ versus: index }),
    whyExcluded: "That class is the one being explained",
    ...classesOf(side),
  });
  const name = "Swap the classes";
  const onclick = () => askWhy(question.versus, question);
  const swap = h("button.swap", { type: "button", "aria-label": name, title: name, onclick }, "⇄");
  return {
    element: [swap, picker.element],
    show(next) {
      question = next;
      picker.show(question.versus, question.target);
      swap.disabled = question.versus === null;
    },
  };
}

function regionControl({ regionTool }) {
  const whole = h(
    "button",
    { type: "button", onclick: () => ask({ box: null }) },
    "Wherever it is predicted",
  );
  return {
    element: h("div.row", { role: "group", "aria-label": "Where" }, whole, regionTool),
    show: ({ box }) => (whole.ariaPressed = String(box === null)),
  };
}

function detectionControl({ task, sides: [{ predictions }] }) {
  const options = predictions.map((found) => [found.place, `${found.name}, ${task.figure(found)}`]);
  const chooser = onSettled(select(options, "", { disabled: !options.length }), (detection) =>
    ask({ detection }),
  );
  return { element: field("Why", chooser), show: ({ detection }) => (chooser.value = detection) };
}

function referenceControl({ task, reference, samples }) {
  const choose = ({ sample, upload, name, text }) =>
    ask({ reference_sample: sample, reference_upload: upload, reference_name: name, text });
  const other = task.asks("text") ? "some words, or another image" : "another image";
  const element = h(
    "div.reference",
    {},
    reference?.url && h("img", { src: reference.url, alt: "" }),
    h(
      "div.stack",
      {},
      h("p", {}, "Why is it like ", h("b.name", {}, reference?.name ?? other), "?"),
      task.asks("text") && textForm(current().params.text ?? reference?.text, choose),
      h(
        "div.row",
        {},
        chooseButton("button", "Choose a reference…", choose),
        sampleButtons(samples, choose, "Reference"),
      ),
      warnings(reference?.warnings ?? []),
    ),
  );
  return { element };
}

function textForm(value, choose) {
  const attributes = { "aria-label": "Text", "data-key": "text", placeholder: "a photo of a cat" };
  const input = h("input", { ...attributes, value, enterkeyhint: "go" });

  function onsubmit(event) {
    event.preventDefault();
    choose({ text: input.value.trim() || null });
  }

  return h("form.text", { onsubmit }, input, h("button", {}, "Explain"));
}
