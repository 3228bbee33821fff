/** The ways to choose an image: pick, drop, paste, or take a sample. */

import { h } from "../lib/dom.js";
import { current, go, link } from "../lib/route.js";
import { acceptDrops } from "../widgets/drop.js";
import { fileButton } from "../widgets/fields.js";
import { samplePath } from "./subject.js";
import { keepUpload } from "./uploads.js";

export function listenForImages(signal) {
  acceptDrops((transfer) => openFirst(transfer.files), signal);
  document.addEventListener("paste", onPaste, { signal });
}

/** A spreadsheet's cell is copied as a picture too, but in a text box its text is meant. */
function onPaste({ target, clipboardData }) {
  if (!(target.matches?.("input") && clipboardData.getData("text"))) openFirst(clipboardData.files);
}

/** It takes any file, since DICOM often has no suffix and the content decides the format. */
export const chooseButton = (selector, label) => fileButton(selector, label, openFirst);

export function sampleButtons(names) {
  const sample = (name) =>
    h(
      "button",
      { type: "button", "data-key": name, onclick: () => open({ sample: name }) },
      h("img", { src: samplePath(name), alt: `Sample: ${name}` }),
    );
  return h("div.samples", { role: "group", "aria-label": "Samples" }, names.map(sample));
}

function openFirst([file]) {
  if (file) open({ upload: keepUpload(file) });
}

/** The model and the methods carry over to the new image. The classes do not. */
function open(source) {
  const { model, maps, seed, robustness } = current().params;
  go(link("/", { ...source, model, maps, seed, robustness }));
}
