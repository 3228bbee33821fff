/** The image itself, as the model is given it, and the ways to change it. */

import { fill, h, svg } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { linkWith } from "../lib/route.js";
import { successive, unlessAborted } from "../lib/tasks.js";
import { failure, warnings } from "../widgets/notices.js";
import { chooseButton, sampleButtons, samplesFor } from "./choosing.js";
import { cueBox, detectionBoxes, regionBox } from "./detections.js";
import { erasureOf } from "./fields.js";
import { lost } from "./losses.js";
import { hasMasks, loadMask } from "./mask.js";
import { stage } from "./stage.js";
import { truthLine } from "./truth.js";

const FEWEST_TILES = 9; // For a smaller image, tiles show little that the plain map does not.

export function photoCard({ catalog, subject, pen, signal }, open) {
  const { image, task, frame, sides } = subject;
  const [picture, nextSignal] = [stage(subject, pen, "The image"), successive(signal)];
  const detections = task.asks("detection") ? sides[0].predictions : [];
  const [errors, offer] = [h("div.wide"), h("div.wide")];
  const cues = svg("g");
  picture.show(sides[0].original);

  function show(question) {
    const { shape, fill: filler, detection, box } = question;
    picture.mark(shape, cues, detectionBoxes(detections, detection, frame), box && regionBox(box));
    fill(offer, tilesOffer(subject, question));
    fill(errors);
    const erasure = erasureOf(shape, filler);
    const loaded = Promise.all([sides[0].photo(erasure), loadMask(subject, sides[0], erasure)]);
    const done = ([photo, overlay]) => picture.show(photo, { overlay });

    function failed(error) {
      picture.show(sides[0].original, { text: h("p", {}, "Not erased") });
      // The comparison fails for the same reason, and says why unless this can be tried again.
      if (error.mayPass)
        fill(
          errors,
          failure(error, () => show(question)),
        );
    }

    unlessAborted(nextSignal(), loaded, done, failed);
  }

  const element = h(
    detections.length || hasMasks(subject) ? "section.card.subject.marked" : "section.card.subject",
    { "aria-label": "Image", tabindex: -1 },
    picture.element,
    detections.length > 1 && h("small.wide", {}, "Click or tap an object to explain it."),
    h("h1.name", {}, image.file.name),
    truthLine(subject, signal, (found) => fill(cues, found.map(cueBox))),
    imageChoices(catalog, subject, open),
    errors,
    offer,
    warnings([...new Set(sides.flatMap((side) => side.warnings))]),
  );
  return { element, show };
}

export function imageChoices(catalog, { sides: [{ model }] }, open) {
  const samples = sampleButtons(samplesFor(model, catalog), open);
  return h("div.row", {}, chooseButton("button", "Change…", open), samples);
}

function tilesOffer({ frame: [, , width, height], sides: [{ model }] }, { marks, box }) {
  const tile = model.tiles.size;
  if (!tile || width * height < FEWEST_TILES * tile[0] * tile[1]) return null;
  const without = { erase: null, place: null, unerased: null, box: null, beside: null, zoom: null };
  const href = linkWith({ ...without, tiles: true, lost: lost({ drawing: marks.length || box }) });
  return h(
    "small",
    {},
    `${count(width)} × ${count(height)} pixels is large for this model. `,
    h("a", { href, "data-key": "tiles" }, "Explain it in tiles"),
  );
}
