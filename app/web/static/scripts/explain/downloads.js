/** A map as files. */

import { bytesIn } from "../lib/data.js";
import { h } from "../lib/dom.js";
import { blob } from "../server/api.js";
import { disclosure } from "../widgets/fields.js";
import { action } from "../widgets/notices.js";
import { save } from "../widgets/save.js";

export function downloads(image, fields, overlay, method) {
  const errors = h("div");
  const offer = (label, suffix, get) =>
    action(label, async () => save(await get(), fileName(image, fields, suffix)), errors);
  const drawnAgain = (format) => () =>
    blob("v1/saliency", { fields: { image: image.file, ...fields, format } });
  return disclosure(
    "Download",
    h(
      "div.row",
      {},
      offer("Overlay PNG", "png", () => bytesIn(overlay.src)),
      offer("Gray PNG", "heatmap.png", drawnAgain("heatmap")),
      offer("Values NPY", "npy", drawnAgain("npy")),
      method?.per_channel && offer("Channels NPY", "channels.npy", drawnAgain("npy_channels")),
    ),
    errors,
  );
}

/** Such as `cat.gradcam.281-not-287.png`. */
export function fileName(image, { method, target, versus }, suffix) {
  const stem = image.file.name
    .split("/")
    .at(-1)
    .replace(/\.[^.]*$/, "")
    .slice(0, 80);
  const classes = [target, versus].filter(Boolean).join("-not-").replaceAll("index:", "");
  return [stem || "image", method, classes, suffix].join(".").replace(/[^\p{L}\p{N}.-]+/gu, "_");
}
