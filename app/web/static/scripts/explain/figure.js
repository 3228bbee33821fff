/** One method's map by one model, and what can be done with that map. */

import { fill, h } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { successive, unlessAborted } from "../lib/tasks.js";
import { action, failure, loading } from "../widgets/notices.js";
import { downloads, mapCalls } from "./downloads.js";
import { union } from "./erasing/boxes.js";
import { Absent, mapErasure, mapFields, mapKey } from "./fields.js";
import { account, colourScale, loadMap, SALIENCY } from "./map.js";
import { robustnessBox } from "./robustness.js";
import { sliceStage } from "./slices.js";
import { stage } from "./stage.js";
import { takesVolumes } from "./tasks.js";

const SLOW_PASSES = 500;

export function figure({ catalog, subject, pen, signal, onCalls }, side) {
  const nextSignal = successive(signal);
  const [name, isVolume] = [`Map by ${side.model.name}`, takesVolumes(side.model)];
  const picture = isVolume ? sliceStage(subject, name) : stage(subject, pen, name);
  const [scale, result, errors] = [h("div.legend"), h("div.stack.result"), h("div")];
  const before = h("small", {}, "This map is from before erasing.");
  const brightest = action("Erase the brightest part", eraseBrightest, errors);
  const robustness = robustnessBox(side, signal, onCalls);
  const saving = downloads(subject, side, catalog.methods);
  const element = h(
    "div.map",
    { tabindex: -1 },
    picture.element,
    h("div.row.scale", {}, scale, pen && brightest),
    errors,
    before,
    result,
    h("footer", {}, robustness.element, saving.element),
  );
  // `drawing` is `{signal, map}`, where the map is a promise. So a button that is clicked early acts
  // on the map that is coming. `fields` are known once the question has been put in this model's terms.
  let question, settings, extras, key, drawing, fields, answer;

  /** The bands' shares are the same for every method, so only the first map asks for them. */
  function show(nextQuestion, nextSettings, isFirst) {
    const previous = key;
    [question, settings] = [nextQuestion, nextSettings];
    extras = {
      ...(isVolume && { format: "slices", axis: question.axis }),
      ...(side.model.takes !== "pictures" && !isFirst && { skip_bands: true }),
    };
    key = mapKey(question, [settings, extras]);
    if (isVolume) picture.turnTo(question.slice);
    else picture.mark(question.shape);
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
    fields = answer = null;
    drawing = { signal: current, map: load(current) };
    saving.show(drawing);

    function done(map) {
      picture.show(map.photo, { overlay: map.overlay, slices: map.slices });
      fill(scale, colourScale(map.answer));
      fill(result, account(map, subject.task, side));
      answer = map.answer;
      onCalls();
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
    const [map, photo] = await Promise.all([
      loadMap(side, own, extras, current),
      side.photo(erasure),
    ]);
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
    const { content } = await side.send(SALIENCY, asked, current);
    const boxes = JSON.parse(await content.text());
    current.throwIfAborted();
    pen.erase({ boxes: union(boxes) });
  }

  function calls() {
    if (!fields) return [];
    return [...mapCalls(subject, { path: SALIENCY, fields, answer }), ...robustness.calls()];
  }

  function close() {
    nextSignal();
    robustness.close();
  }

  return { element, show, calls, close };
}
