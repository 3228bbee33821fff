/** The one change that a what-if makes, chosen by what the user suspects. */

import { fill, h } from "../../lib/dom.js";
import { field, fileField, select } from "../../widgets/fields.js";
import { cutOuts } from "../region.js";

export const CHANGE_OPTIONS = ["paste", "at", "hide", "fill", "swap", "transform"];

const SWAPS = ["background", "border"];
const EDGES = ["Left", "Top", "Right", "Bottom"];
const BOTTOM_STRIP = [0, 0.9, 1, 1];

/** `preset` may have a drawn region. */
export function suspicionForm(preset) {
  const drawn = preset.region?.split(",").map(Number);
  const mark = fileField("Picture of the mark", "A PNG file may be partly transparent.");
  const region = regionFields(drawn ?? BOTTOM_STRIP);
  const property = select([], "");
  const filling = preset.fill ? `, with the fill “${preset.fill}”` : "";
  const suspicions = {
    background: {
      title: "The background",
      read: () => ({ swap: "background" }),
    },
    border: {
      title: "The image’s border",
      read: () => ({ swap: "border" }),
    },
    paste: {
      title: "A mark, such as a logo",
      about: `It is pasted on each image, ${drawn ? "over this region" : "at a random place"}.`,
      parts: [mark.element, drawn && region.element],
      read() {
        if (!mark.read()) throw new Error("Choose the picture of the mark.");
        return { paste: mark.read(), at: drawn && region.read() };
      },
    },
    hide: {
      title: "One region of the images",
      about: `It is hidden in each image${filling}. You can also draw it, under Explain.`,
      parts: region.element,
      read: () => ({ hide: region.read(), fill: preset.fill }),
    },
    transform: {
      title: "Colour, sharpness or the like",
      about: "That property of each image is changed.",
      parts: field("Property", property),
      read: () => ({ transform: property.value }),
    },
    findings: findingFromFile(),
  };
  const titles = Object.entries(suspicions).map(([name, { title }]) => [name, title]);
  const first = Object.hasOwn(suspicions, preset.change) ? preset.change : "background";
  const menu = select(titles, first, { onchange: draw });
  const [choice, parts] = [field("What might it rely on?", menu, " "), h("div.stack")];

  function draw() {
    fill(choice.lastChild, suspicions[menu.value].about);
    fill(parts, suspicions[menu.value].parts);
  }

  /** The server lists the swaps and the transforms that suit the model, with what each does. */
  function showTerms({ swap: swaps, transform: transforms }) {
    for (const option of [...menu.options].filter(({ value }) => SWAPS.includes(value))) {
      suspicions[option.value].about = swaps[option.value];
      option.disabled = !(option.value in swaps);
    }
    if (menu.selectedOptions[0].disabled) menu.value = "paste";
    draw();
    const wanted = property.value || "sharpness";
    const option = ([name, about]) =>
      h("option", { value: name, selected: name === wanted }, `${name}: ${about}`);
    fill(property, Object.entries(transforms).map(option));
  }

  mark.put(cutOuts.get(preset.cutout));
  draw();
  return {
    element: h("div.stack", {}, choice, parts),
    read: () => suspicions[menu.value].read(),
    showTerms,
  };
}

function findingFromFile() {
  const [file, id] = [fileField("Findings"), h("input", { placeholder: "c0-1" })];
  return {
    title: "A finding from a file",
    about: "A finding of a discovery.json or a whatif.json is repeated.",
    parts: h("div.params.wide", {}, file.element, field("Its id", id)),
    read: () => ({ findings: file.read(), finding: id.value }),
  };
}

/** Four edges in percent, beside a sketch of where they lie. `read` gives them as shares. */
function regionFields(shares) {
  const inputs = EDGES.map((_, side) => {
    const value = Number((100 * shares[side]).toFixed(1));
    const limits = { min: 0, max: 100, step: "any", required: true };
    return h("input", { type: "number", value, oninput: draw, ...limits });
  });
  const sketch = h("span.sketch");

  function draw() {
    const [left, top, right, bottom] = inputs.map((input) => input.valueAsNumber);
    sketch.style.setProperty("--inset", `${top}% ${100 - right}% ${100 - bottom}% ${left}%`);
  }

  draw();
  const fields = inputs.map((input, side) => field(EDGES[side], input));
  return {
    element: h(
      "fieldset",
      {},
      h("legend", {}, "Its edges, in percent of each side"),
      h("div.region-fields", {}, fields, sketch),
    ),
    read: () => inputs.map((input) => Number((input.valueAsNumber / 100).toFixed(6))).join(),
  };
}
