/** The page before there is an image, or after one was refused. */

import { h } from "../lib/dom.js";
import { go, link, linkWith } from "../lib/route.js";
import { loadModel } from "../server/catalog.js";
import { failure } from "../widgets/notices.js";
import {
  chooseButton,
  listenForImages,
  restoreOrOpenWith,
  sampleButtons,
  samplesFor,
} from "./choosing.js";
import { namedModelField } from "./models.js";
import { hasImage, MissingModel } from "./subject.js";

const FORMATS = {
  pictures: "JPEG, PNG, WebP, AVIF, TIFF, BMP and GIF; HEIC and DICOM if the server reads them",
  bands: "This model takes bands: a TIFF, a GeoTIFF or a .npy file",
  scans: "This model takes scans: NIfTI, a zip of one DICOM series, or a .npy file",
  clips: "This model takes clips: a GIF, a TIFF of many pages, a zip of frames, or a .npy file",
};

export async function startView({ catalog, params, signal }, error) {
  const { models } = catalog;
  const name = models.includes(params.model) ? params.model : models[0];
  // A model that cannot run must not keep the user from choosing another. Its first image says why.
  const model = await loadModel(name, signal).catch(() => ({ takes: "pictures" }));
  const [open, samples] = [restoreOrOpenWith(name), samplesFor(model, catalog)];
  const onModel = (chosen) => go(link("/", { model: chosen }));
  const isUnserved = !hasImage(params) && params.model && params.model !== name;
  const mayFitTiles = error?.status === 413 && model.tiles?.size;
  listenForImages(open, signal);
  const element = h(
    "div.start",
    {},
    h("h1", {}, "See which pixels drove the answer"),
    h(
      "p.lead",
      {},
      "Explain any class, erase a part to see what changes, and compare methods and models.",
    ),
    error && failure(error),
    mayFitTiles &&
      h("p", {}, h("a.button", { href: linkWith({ tiles: true }) }, "Explain it in tiles")),
    isUnserved && failure(new Error(`This server has no model named ${params.model}.`)),
    error instanceof MissingModel && otherModels(models),
    h(
      "div.dropzone",
      {},
      chooseButton("button.primary", "Choose an image", open),
      h("p", {}, "or drop or paste one here"),
      h("small", {}, FORMATS[model.takes]),
    ),
    samples.length > 0 && h("h2.eyebrow", {}, "Or try a sample"),
    sampleButtons(samples, open),
    models.length > 1
      ? namedModelField(models, name, onModel)
      : h("p.soft", {}, "Model: ", h("code", {}, name)),
    h(
      "p",
      {},
      "Have a folder? ",
      h("a", { href: link("/batches", { model: name }) }, "Ask about many images"),
    ),
  );
  return { title: "Explain", element };
}

/** The classes are left behind, since their indices may mean others to another model. */
function otherModels(models) {
  const without = { target: null, versus: null, detection: null };
  const offer = (model) => h("a.button", { href: linkWith({ model, ...without }) }, model);
  return h("div.row", {}, "Show this image with", models.map(offer));
}
