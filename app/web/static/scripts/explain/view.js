/** Explaining one image. */

import { stepper } from "../batches/gallery/stepper.js";
import { h } from "../lib/dom.js";
import { change } from "../lib/route.js";
import { successive, unlessAborted } from "../lib/tasks.js";
import { listenForImages, openWith, samplesFor } from "./choosing.js";
import { afterClasses } from "./classes.js";
import { comparison, hasComparison } from "./comparison.js";
import { commandBox } from "./curl.js";
import { eraseTools } from "./erasing/tools.js";
import { boxField, erasureOf, settled } from "./fields.js";
import { inputsForm } from "./inputs/form.js";
import { modelFields } from "./models.js";
import { nextStep } from "./next.js";
import { noticeList } from "./notices.js";
import { panelGrid } from "./panels.js";
import { photoCard } from "./photo.js";
import { predictionList } from "./predictions.js";
import { readQuestion } from "./question.js";
import { settingsBox } from "./settings.js";
import { startView } from "./start.js";
import { hasImage, loadSubject } from "./subject.js";
import { takesVolumes } from "./tasks.js";
import { tiledWorkspace } from "./tiles/view.js";
import { questionBar, viewBar } from "./toolbar.js";

export { IDENTITY } from "./question.js";

export async function explainView(context) {
  const { catalog, params, signal } = context;
  if (!hasImage(params)) return startView(context);
  if (!params.model && !params.evaluation) {
    // The address gets the model, so that a link means the same if the server's first one changes.
    // That ends this view, and opens another.
    return change({ model: catalog.models[0] }, { replace: true });
  }
  try {
    const subject = await loadSubject(catalog, params, signal);
    const view = (subject.isTiled ? tiledWorkspace : workspace)(catalog, subject, signal);
    return { ...view, update: afterClasses(subject, view.update, signal) };
  } catch (error) {
    if (error.mayPass || signal.aborted) throw error;
    return startView(context, error);
  }
}

function workspace(catalog, subject, signal) {
  const [element, [first]] = [h("div.workspace"), subject.sides];
  const [open, nextSignal] = [openWith(first.model.name), successive(signal)];
  listenForImages(open, signal);

  const onTool = (tool) => (element.dataset.tool = tool ?? "none");
  const tools = takesVolumes(first.model) ? null : eraseTools(subject, signal, onTool);
  const context = { catalog, subject, signal, pen: tools?.pen };
  const commands = commandBox(subject);
  const grid = panelGrid({ ...context, onCalls: commands.show });
  const photo = photoCard(context, open);
  const models = modelFields(catalog, subject, signal);
  const predictions = predictionList(subject);
  const compared = comparison(subject, signal, (text) => tools?.showOutcome(text));
  const next = nextStep(subject, signal);
  const samples = samplesFor(first.model, catalog);
  const asked = questionBar(subject, { samples, regionTool: tools?.region });
  const [viewing, settings, notices] = [
    viewBar(grid.controls),
    settingsBox(catalog),
    noticeList(subject),
  ];

  const answers = [models, predictions, compared, next].map((part) => part.element);
  element.append(
    h("div.stack", {}, photo.element, h("section.card.stack.answers", {}, answers)),
    h(
      "div.stack",
      {},
      stepper(catalog, subject.evaluation, signal),
      notices.element,
      inputsForm(subject, signal),
      h("div.card.toolbar", {}, asked.element, viewing.element),
      tools?.element,
      grid.element,
      settings.element,
      commands.element,
    ),
  );

  function update(params) {
    const [question, current] = [readQuestion(params, subject), nextSignal()];
    for (const side of subject.sides) side.turnTo(erasureOf(question.shape, question.fill));
    notices.show(params, question);
    predictions.element.classList.toggle("superseded", hasComparison(subject, question));
    for (const part of [tools, photo, models, next, settings, grid, viewing]) part?.show(question);
    if (subject.task.name !== "segmentation") return showAnswers(question, first.predictions);

    // A segmenter's class and areas depend on the region, and the server gives both.
    asked.show(question);
    const loaded = Promise.all([settled(subject, question), first.predict(boxField(question.box))]);
    const failed = () => showAnswers(question, []); // The maps fail too, and say why.
    unlessAborted(current, loaded, (answer) => showAnswers(...answer), failed);
  }

  function showAnswers(question, found) {
    predictions.show(question, found);
    compared.show(question);
    asked.show(question);
  }

  return { title: subject.image.file.name, element, update };
}
