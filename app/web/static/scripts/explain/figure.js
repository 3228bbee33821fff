/** One method's map by one model, and what can be done with that map. */

import { fill, h } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { successive, unlessAborted } from "../lib/tasks.js";
import { action, failure, loading, warnings } from "../widgets/notices.js";
import { downloads, fileName } from "./downloads.js";
import { union } from "./erasing/boxes.js";
import { Absent, mapErasure, mapFields, mapKey } from "./fields.js";
import { caption, colourScale, loadMap } from "./map.js";
import { robustnessBox } from "./robustness.js";
import { stage } from "./stage.js";

const SLOW_PASSES = 500;

export function figure({ catalog, subject, pen, signal, onCalls }, side) {
  const nextSignal = successive(signal);
  const picture = stage(subject, pen, `Map by ${side.model.name}`);
  const [scale, result, errors] = [h("div.legend"), h("div.stack.result"), h("div")];
  const before = h("small", {}, "This map is from before erasing.");
  const brightest = action("Erase the brightest part", eraseBrightest, errors);
  const robustness = robustnessBox(subject, side, signal, onCalls);
  const saving = downloads(subject, side, catalog.methods);
  const element = h(
    "div.map",
    { tabindex: -1 },
    subject.sides.length > 1 && h("h3.name", {}, side.model.name),
    picture.element,
    h("div.row.scale", {}, scale, brightest),
    errors,
    before,
    result,
    h("footer", {}, robustness.element, saving.element),
  );
  // `drawing` is `{signal, map}`, where the map is a promise. So a button that is clicked early acts
  // on the map that is coming. `fields` are known once the question has been put in this model's terms.
  let question, settings, key, drawing, fields;

  function show(nextQuestion, nextSettings) {
    const previous = key;
    [question, settings, key] = [nextQuestion, nextSettings, mapKey(nextQuestion, nextSettings)];
    picture.mark(question.shape);
    before.hidden = !(question.unerased && question.shape.length);
    if (key !== previous) draw();
    robustness.show(question, drawing);
  }

  /** The old map goes at once, and its request is aborted: it answers another question. */
  function draw() {
    const [current, { passes } = {}] = [nextSignal(), catalog.methods.get(settings.method)];
    const cost = passes > SLOW_PASSES ? ` It takes ${count(passes)} passes at its defaults.` : "";
    picture.show(side.original, { text: loading(`Drawing the map…${cost}`) });
    for (const part of [scale, result, errors]) fill(part);
    brightest.hidden = robustness.element.hidden = false;
    fields = null;
    drawing = { signal: current, map: load(current) };
    saving.show(drawing);

    function done(map) {
      picture.show(map.photo, { overlay: map.overlay });
      fill(scale, colourScale(map.answer));
      const own = map.answer.warnings.filter((text) => !side.warnings.includes(text));
      fill(
        result,
        caption(map, subject.task, side.model.labels),
        h("small", {}, map.answer.legend),
        warnings(own),
      );
    }

    function failed(error) {
      const isAbsent = error instanceof Absent;
      picture.show(side.original, { text: h("p", {}, isAbsent ? error.message : "No map") });
      brightest.hidden = robustness.element.hidden = true;
      fill(result, !isAbsent && failure(error, retry));
    }

    unlessAborted(current, drawing.map, done, failed);
  }

  async function load(current) {
    const erasure = mapErasure(question);
    const own = await mapFields(subject, side, question, settings);
    current.throwIfAborted();
    fields = own;
    onCalls();
    const [map, photo] = await Promise.all([loadMap(side, own, current), side.photo(erasure)]);
    return { ...map, photo };
  }

  function retry() {
    draw();
    robustness.show(question, drawing);
  }

  async function eraseBrightest() {
    const { signal: current, map } = drawing;
    const { fields: own } = await map;
    const asked = { ...own, format: "brightest", without: JSON.stringify(question.shape) };
    const { content } = await side.send("v1/saliency", asked, current);
    const boxes = JSON.parse(await content.text());
    current.throwIfAborted();
    pen.erase({ boxes: union(boxes) });
  }

  function calls() {
    if (!fields) return [];
    const saliency = {
      path: "v1/saliency",
      imageField: "image",
      fields: { ...fields, format: "png" },
      output: fileName(subject, fields, "png"),
    };
    return [saliency, ...robustness.calls()];
  }

  function close() {
    nextSignal();
    robustness.close();
  }

  return { element, show, calls, close };
}
