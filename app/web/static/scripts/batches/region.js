/** From one image to a what-if on a whole batch: the steps that the Explain view offers. */

import { h, uniqueId } from "../lib/dom.js";
import { go, link } from "../lib/route.js";
import { action } from "../widgets/notices.js";
import { cueLink, onSameImages, step } from "./next.js";

/** An address cannot hold a picture, so it names one of these. */
export const cutOuts = new Map();

/**
 * Offers to hide a drawn region in every image, or to paste what it shows on each.
 *
 * `boxes` are `[left, top, right, bottom]` in an image of `size`, and the region is the one box
 * around them all. `picture` is an `<img>` of that image with nothing erased, at any scale. With no
 * `evaluation`, the form asks for the images.
 */
export function regionSteps({ model, evaluation, boxes, size, fill, picture }) {
  const region = sharesAround(boxes, size);
  const common = { kind: "whatif", model, source: evaluation?.id, region: region.join() };
  const errors = h("div");

  async function paste() {
    const cutout = uniqueId();
    cutOuts.set(cutout, await cutOut(picture, region, size));
    go(link("/batches", { ...common, change: "paste", cutout }));
  }

  const steps = [
    step("Hide it in every image", link("/batches", { ...common, change: "hide", fill })),
    picture && action("Paste it on every image", paste, errors),
  ];
  return h("div.stack", {}, h("div.row", {}, steps), errors);
}

/** For a mistake, as `/images` lists it: the cues that may be why, or the way to find them. */
export function mistakeSteps(evaluation, { cues }) {
  if (evaluation.analysis !== "discover")
    return h("a", { href: onSameImages(evaluation, "discover") }, "Find what misleads the model");
  return cues.map(({ id }) => cueLink(evaluation, id, `It has the cue ${id}`));
}

function sharesAround(boxes, size) {
  return [Math.min, Math.min, Math.max, Math.max].map((extreme, side) => {
    const share = extreme(...boxes.map((box) => box[side])) / size[side % 2];
    return Number(Math.min(Math.max(share, 0), 1).toFixed(3));
  });
}

async function cutOut(picture, [left, top, right, bottom], [width, height]) {
  await picture.decode();
  const sides = [(right - left) * width, (bottom - top) * height].map((side) => Math.ceil(side));
  const canvas = new OffscreenCanvas(...sides);
  const corner = [-left * width, -top * height];
  canvas.getContext("2d").drawImage(picture, ...corner, width, height);
  return new File([await canvas.convertToBlob()], "region.png");
}
