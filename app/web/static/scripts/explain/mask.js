/** A segmenter's prediction as colours. */

import { loadedImage } from "../lib/data.js";
import { h } from "../lib/dom.js";
import { sameClass } from "../server/catalog.js";
import { takesVolumes } from "./tasks.js";

const LONGEST_SIDE = 640; // The mask has the size of the upload, and is never shown that large.
const NO_CLASS = 255;
const GOLDEN_ANGLE = 2.39996; // In radians. It keeps neighbouring classes' hues far apart.

/** With more classes a mask has 16 bits, of which a canvas keeps only the upper 8. */
export const hasMasks = ({ task, sides, isTiled }) =>
  task.name === "segmentation" &&
  !isTiled &&
  sides.every(({ model }) => model.labels.length <= NO_CLASS && !takesVolumes(model));

/** `[red, green, blue]`. A class has one colour in both models, and a background is black. */
function colourOf({ sides: [first] }, model, index) {
  if (index === model.background) return [0, 0, 0];
  const number = sameClass(model, index, first.model) ?? first.model.labels.length + index;
  const level = (third) => Math.cos((number - 1) * GOLDEN_ANGLE + (third * 2 * Math.PI) / 3);
  return [0, 1, 2].map((third) => Math.round(140 + 115 * level(third)));
}

/** The key to a class's colour, to stand before its name. */
export function swatch(subject, model, index) {
  if (!hasMasks(subject)) return null;
  const element = h("span.swatch");
  element.style.background = `rgb(${colourOf(subject, model, index)})`;
  return element;
}

/** A layer with each pixel's class in the picture so erased, or null where there are no masks. */
export async function loadMask(subject, side, erasure) {
  if (!hasMasks(subject)) return null;
  const classes = await loadedImage(await side.mask(erasure));
  const scale = Math.min(1, LONGEST_SIDE / Math.max(classes.width, classes.height));
  const [width, height] = [classes.width, classes.height].map((n) => Math.ceil(n * scale));
  const canvas = h("canvas.mask", { width, height, "aria-hidden": "true" });
  const context = canvas.getContext("2d", { willReadFrequently: true });
  context.imageSmoothingEnabled = false; // A blend of two classes would be a third.
  context.drawImage(classes, 0, 0, width, height);

  const colours = side.model.labels.map((_, n) => [...colourOf(subject, side.model, n), 255]);
  const pixels = context.getImageData(0, 0, width, height);
  for (let at = 0; at < pixels.data.length; at += 4) {
    pixels.data.set(colours[pixels.data[at]] ?? [0, 0, 0, 0], at);
  }
  context.putImageData(pixels, 0, 0);
  return canvas;
}
