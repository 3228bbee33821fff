/** The ways to choose an image: pick, drop, paste, or take a sample. */

import { h } from "../lib/dom.js";
import { change, current, go, link } from "../lib/route.js";
import { acceptDrops } from "../widgets/drop.js";
import { fileButton } from "../widgets/fields.js";
import { REFERENCE } from "./address.js";
import { lost } from "./losses.js";
import { samplePath } from "./subject.js";
import { haveSameContent, keepUpload } from "./uploads.js";

// These carry over to another image. Its classes, its inputs and what is drawn on it do not.
const CARRIED = ["beside", "maps", "seed", "robustness", "fill", "opacity", "tiles", ...REFERENCE];

/** In this file, `onChoice` gets `{sample}` or `{upload, name}`. */
export function listenForImages(onChoice, signal) {
  const choose = firstOf(onChoice);
  acceptDrops((transfer) => choose(transfer.files), signal);
  document.addEventListener("paste", onPaste, { signal });

  /** A spreadsheet's cell is copied as a picture too, but in a text box its text is meant. */
  function onPaste({ target, clipboardData }) {
    if (!(target.matches?.("input") && clipboardData.getData("text"))) choose(clipboardData.files);
  }
}

/** It takes any file, since DICOM often has no suffix and the content decides the format. */
export const chooseButton = (selector, label, onChoice) =>
  fileButton(selector, label, firstOf(onChoice));

/** The samples are photos, so a model of bands or volumes has none. */
export const samplesFor = (model, { samples }) => (model.takes === "pictures" ? samples : []);

export function sampleButtons(names, onChoice, role = "Sample") {
  if (!names.length) return null;
  const sample = (name) =>
    h(
      "button",
      { type: "button", "data-key": `${role} ${name}`, onclick: () => onChoice({ sample: name }) },
      h("img", { src: samplePath(name), alt: `${role}: ${name}` }),
    );
  return h("div.samples", { role: "group", "aria-label": `${role}s` }, names.map(sample));
}

/** An `onChoice` that shows the image with this model. */
export const openWith = (model) => (source) => {
  const { params } = current();
  const carried = Object.fromEntries(CARRIED.map((name) => [name, params[name]]));
  go(link("/", { ...source, model, ...carried }));
};

/** The same, but the very file that the address lacks gets the whole of its question. */
export const restoreOrOpenWith = (model) => (source) => {
  const { upload, name } = current().params;
  if (upload && source.upload && haveSameContent(upload, source.upload))
    change({ ...source, model }, { replace: true });
  else openWith(model)({ ...source, lost: lost({ file: upload && source.name === name }) });
};

let latest = null;

/** A large file takes a while to read, and must not overtake one that was chosen after it. */
const firstOf =
  (onChoice) =>
  async ([file]) => {
    if (!file) return;
    latest = file;
    const upload = await keepUpload(file);
    if (latest === file) onChoice({ upload, name: file.name });
  };
