/** A map on its photo, and the words and colours to read it by. */

import { loadedImage } from "../lib/data.js";
import { h } from "../lib/dom.js";
import { figure, percent } from "../lib/format.js";
import { json } from "../server/api.js";
import { nameOf } from "../server/catalog.js";

export async function loadMap({ image, model }, fields, signal) {
  const answer = await json("v1/saliency", { fields: { image: image.file, ...fields }, signal });
  if (answer.target.label !== model.labels[answer.target.index]) {
    throw new Error("The server now has other classes under this model’s name. Reload the page.");
  }
  const overlay = await loadedImage(`data:image/png;base64,${answer.overlay_png}`);
  overlay.className = "overlay";
  overlay.alt = `${answer.method} map for ${nameOf(model.labels, answer.target.index)}`;
  return { answer, overlay };
}

/** The server gives the preview and the overlay one geometry, so they only need the same box. */
export function stage(preview, cover) {
  const element = h("div.stage", {}, h("img.photo", { src: preview.src, alt: "" }), cover);
  element.style.setProperty("--shape", preview.naturalWidth / preview.naturalHeight);
  return element;
}

/** All of it comes from the answer, so it says what was drawn and not what was asked. */
export function caption(answer, labels) {
  const named = ({ index, probability }) => [
    h("b", {}, nameOf(labels, index)),
    ` (${percent(probability)})`,
  ];
  const details = Object.entries(answer.details).map(
    ([name, value]) => `${name.replaceAll("_", " ")}: ${toText(value)}`,
  );
  return h(
    "p.caption",
    {},
    named(answer.target),
    answer.versus && [", not ", named(answer.versus)],
    h("small", {}, [`sign: ${answer.sign}`, ...details].join(" · ")),
  );
}

export function legend({ sign, legend: text }) {
  const [scale, ticks] =
    sign === "signed" ? ["signed", ["−", "0", "+"]] : ["unsigned", ["least", "most"]];
  return h(
    "div.legend",
    {},
    h("img", { src: `static/scales/${scale}.png`, alt: "" }),
    h(
      "div.ticks",
      { "aria-hidden": "true" },
      ticks.map((tick) => h("span", {}, tick)),
    ),
    h("p", {}, text),
  );
}

function toText(value) {
  if (typeof value === "number" && !Number.isInteger(value)) return figure(value);
  return typeof value === "string" && value ? value : JSON.stringify(value);
}
