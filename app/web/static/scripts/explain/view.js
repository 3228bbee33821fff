/** Explaining one image. */

import { fill, h } from "../lib/dom.js";
import { change } from "../lib/route.js";
import { modelField } from "../widgets/fields.js";
import { warnings } from "../widgets/notices.js";
import { chooseButton, listenForImages, sampleButtons } from "./choosing.js";
import { commandBox } from "./curl.js";
import { originNotice } from "./origin.js";
import { panelGrid } from "./panels.js";
import { predictionList } from "./predictions.js";
import { readQuestion } from "./question.js";
import { settingsBox } from "./settings.js";
import { startView } from "./start.js";
import { hasImage, loadSubject } from "./subject.js";
import { toolbar } from "./toolbar.js";

export const IDENTITY = ["model", "sample", "upload", "evaluation", "position", "name", "scored"];

export async function explainView({ catalog, params, signal }) {
  listenForImages(signal);
  if (!hasImage(params)) return startView(catalog, params);
  try {
    return workspace(catalog, await loadSubject(catalog, params, signal), signal);
  } catch (error) {
    if (error.mayPass) throw error;
    return startView(catalog, params, error);
  }
}

function workspace(catalog, subject, signal) {
  const { image, model, preview } = subject;
  const commands = commandBox(subject.image);
  const grid = panelGrid({ catalog, subject, signal, onCalls: commands.show });
  const bar = toolbar(subject, grid);
  const predictions = predictionList(subject);
  const settings = settingsBox(catalog);
  const origin = h("div.stack");
  // Another model has other classes, so an index would silently mean something else.
  const onModel = (name) => change({ model: name, target: null, versus: null });

  const picture = h(
    "section.card.subject",
    { "aria-label": "Image" },
    h("img", { src: preview.src, alt: "" }),
    h("h1.name", {}, image.file.name),
    h("div.row", {}, chooseButton("button", "Change…"), sampleButtons(catalog.samples)),
    warnings(subject.warnings),
  );
  const classes = h(
    "section.card.stack",
    {},
    modelField(catalog.models, model.name, onModel),
    predictions.element,
  );
  const maps = h(
    "div.stack",
    {},
    origin,
    bar.element,
    grid.element,
    settings.element,
    commands.element,
  );

  return {
    title: image.file.name,
    element: h("div.workspace", {}, h("div.stack", {}, picture, classes), maps),
    update(params) {
      const question = readQuestion(params, subject);
      fill(origin, originNotice(params, subject, question));
      for (const part of [bar, predictions, settings, grid]) part.show(question);
    },
  };
}
