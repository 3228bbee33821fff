/** Explaining a large image in tiles. One run gives the predictions, the picture and the map. */

import { stepper } from "../../batches/gallery/stepper.js";
import { h } from "../../lib/dom.js";
import { change, linkWith } from "../../lib/route.js";
import { loadRefusals } from "../../server/catalog.js";
import { glossary } from "../../widgets/terms.js";
import { listenForImages, openWith } from "../choosing.js";
import { commandBox } from "../curl.js";
import { modelFields } from "../models.js";
import { noticeList } from "../notices.js";
import { panel } from "../panel.js";
import { imageChoices } from "../photo.js";
import { predictionList } from "../predictions.js";
import { ask, mapOf, readQuestion } from "../question.js";
import { described } from "../side.js";
import { zoomTogether } from "../stage.js";
import { questionBar, viewBar } from "../toolbar.js";
import { tiledFigure } from "./figure.js";

const DOUBLINGS = 6;
const TERMS = [
  ["Tile", "A part of the image at its own resolution, as large as the model’s input."],
  ["Zoom", "Use the slider or a double click, and drag to move. Each level has its own scale."],
];

export function tiledWorkspace(catalog, subject, signal) {
  const [{ image, task, evaluation }, [{ model }]] = [subject, subject.sides];
  const open = openWith(model.name);
  listenForImages(open, signal);
  const grid = h("div.panels.tiled");
  const setZoom = zoomTogether(grid);
  const setOpacity = (value) => grid.style.setProperty("--opacity", value);
  const viewing = viewBar({ setOpacity, setZoom, doublings: DOUBLINGS });
  const [commands, notices, predictions] = [
    commandBox(subject),
    noticeList(subject),
    predictionList(subject),
  ];
  const [models, asked] = [modelFields(catalog, subject, signal), questionBar(subject, {})];
  const refusals = loadRefusals("methods", model.name, signal);
  const method = panel(
    { catalog, subject, signal, refusals, onAnswer, lookAt },
    { figure: tiledFigure, onChange: (map) => ask({ maps: [map] }) },
  );
  let [question, answer, found] = [null, null, null];
  const whole = h("a", { "data-key": "tiles" }, "Explain it whole");
  grid.append(method.element);

  function lookAt(zoom, place) {
    setZoom(zoom, place);
    const within = Math.min(Math.max(zoom, 1), 2 ** DOUBLINGS);
    change({ zoom: Number(within.toFixed(2)) }, { replace: true });
  }

  function onAnswer(next) {
    answer = next;
    // The predictions stay while the next map is drawn, since they do not depend on the question.
    if (answer)
      found = described(answer.predictions, model, answer.image.width * answer.image.height);
    showAnswers();
    commands.show(method.calls());
  }

  function showAnswers() {
    const settled = { ...question, target: question.target ?? answer?.target.index ?? null };
    asked.show(settled);
    predictions.element.hidden = !found;
    predictions.show({ ...settled, box: null }, found ?? []);
  }

  function update(params) {
    question = readQuestion(params, subject);
    whole.href = linkWith({ tiles: evaluation ? false : null, zoom: null, lost: null });
    notices.show(params, question);
    models.show(question);
    viewing.show(question);
    method.show(question, question.maps[0] ?? mapOf({ method: "auto" }));
    showAnswers();
  }

  const element = h(
    "div.workspace",
    {},
    h(
      "div.stack",
      {},
      h(
        "section.card.stack",
        { "aria-label": "Image" },
        h("h1.name", {}, image.file.name),
        imageChoices(catalog, subject, open),
        h("small", {}, "It is explained in tiles. To erase a part or compare models: ", whole),
      ),
      h("section.card.stack.answers", {}, models.element, predictions.element),
    ),
    h(
      "div.stack",
      {},
      stepper(catalog, evaluation, signal),
      notices.element,
      h("div.card.toolbar", {}, asked.element, viewing.element),
      h("div.maps", {}, grid, h("div.footnote", {}, glossary([...TERMS, ...task.terms]))),
      commands.element,
    ),
  );
  return { title: image.file.name, element, update };
}
