/** The page before there is an image, or after one was refused. */

import { h } from "../lib/dom.js";
import { go, link } from "../lib/route.js";
import { modelField } from "../widgets/fields.js";
import { failure } from "../widgets/notices.js";
import { chooseButton, sampleButtons } from "./choosing.js";

export function startView({ models, samples }, params, error) {
  const isServed = models.includes(params.model ?? models[0]);
  const onModel = (model) => go(link("/", { model }));
  const element = h(
    "div.start",
    {},
    h("h1", {}, "See which pixels drove the answer"),
    h(
      "p.lead",
      {},
      "Explain any class, compare methods side by side, and measure whether a map holds up.",
    ),
    error && failure(error),
    h(
      "div.dropzone",
      {},
      chooseButton("button.primary", "Choose an image"),
      h("p", {}, "or drop or paste one here"),
      h(
        "small",
        {},
        "JPEG, PNG, WebP, AVIF, TIFF, BMP and GIF; HEIC and DICOM if the server reads them",
      ),
    ),
    h("h2.eyebrow", {}, "Or try a sample"),
    sampleButtons(samples),
    models.length > 1 || !isServed
      ? modelField(models, params.model ?? models[0], onModel)
      : h("p.soft", {}, "Model: ", h("code", {}, models[0])),
  );
  return { title: "Explain", element };
}
