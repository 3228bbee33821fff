/** One map in tiles: its progress, and then the picture to zoom into. */

import { fill, h } from "../../lib/dom.js";
import { capitalised, count } from "../../lib/format.js";
import { successive, unlessAborted } from "../../lib/tasks.js";
import { classField } from "../../server/catalog.js";
import { failure, loading } from "../../widgets/notices.js";
import { downloads, mapCalls } from "../downloads.js";
import { mapKey, methodFields } from "../fields.js";
import { account, colourScale } from "../map.js";
import { emptyStage } from "../stage.js";
import { showPieces } from "./pieces.js";
import { loadTiledMap, TILED } from "./stream.js";

const TILES_IN_VIEW = 2;

/** `onAnswer` gets each answer, and null while there is none. `lookAt` takes a zoom and a place. */
export function tiledFigure({ catalog, subject, signal, onAnswer, lookAt }, side) {
  const nextSignal = successive(signal);
  const picture = emptyStage("The map. Zoom in, and the arrow keys move it.");
  const [scale, result] = [h("div.legend"), h("div.stack.result")];
  const strongest = h(
    "button",
    { type: "button", onclick: showStrongest },
    "Zoom to the strongest tile",
  );
  const saving = downloads(subject, side, catalog.methods);
  const element = h(
    "div.map",
    { tabindex: -1 },
    picture.element,
    h("div.row.scale", {}, scale, strongest),
    result,
    h("footer", {}, saving.element),
  );
  let [key, fields, answer] = [null, null, null];
  picture.setShape(2, 1);
  panByDragging(picture);

  picture.sheet.addEventListener("dblclick", ({ clientX, clientY }) => {
    const { left, top, width, height } = picture.sheet.getBoundingClientRect();
    zoomBy(2, [(clientX - left) / width, (clientY - top) / height]);
  });

  function show(question, map) {
    if (mapKey(question, map) === key) return;
    key = mapKey(question, map);
    fields = {
      model: side.model.name,
      ...methodFields(map),
      target: classField(question.target),
      versus: classField(question.versus),
      box: question.box && JSON.stringify(question.box),
      seed: question.seed,
    };
    draw();
  }

  function draw() {
    const current = nextSignal();
    for (const part of [picture.sheet, scale, result]) fill(part);
    picture.say(loading("Sending the image…"));
    strongest.hidden = true;
    onAnswer((answer = null));
    const map = loadTiledMap(side, fields, current, (progress) =>
      picture.say(progressOf(progress)),
    );
    saving.show({ signal: current, map });

    function done(loaded) {
      answer = loaded.answer;
      picture.say(null);
      picture.setShape(answer.image.width, answer.image.height);
      showPieces(picture, loaded, current);
      fill(scale, colourScale(answer));
      fill(result, account(loaded, subject.task, side));
      strongest.hidden = !answer.details.tiles.strongest;
      onAnswer(answer);
    }

    function failed(error) {
      picture.say(h("p", {}, "No map"));
      fill(result, failure(error, draw));
    }

    unlessAborted(current, map, done, failed);
  }

  function showStrongest() {
    const { width, height } = answer.image;
    const [left, top, right, bottom] = answer.details.tiles.strongest.box;
    const side = (picture.sheet.clientWidth * Math.max(right - left, bottom - top)) / width;
    const room = Math.min(picture.viewport.clientWidth, picture.viewport.clientHeight);
    zoomBy(room / side / TILES_IN_VIEW, [(left + right) / 2 / width, (top + bottom) / 2 / height]);
  }

  function zoomBy(factor, place) {
    lookAt(factor * getComputedStyle(picture.sheet).getPropertyValue("--zoom"), place);
  }

  const calls = () => mapCalls(subject, { path: TILED, fields, answer });
  return { element, show, calls, close: nextSignal };
}

function progressOf({ about, done, total }) {
  const amount = total > 1 && `: ${count(done)} of ${count(total)}`;
  const bar = h("progress", { value: done, max: total, "aria-label": about });
  return h("p.working", {}, capitalised(about), amount, bar);
}

/** A finger scrolls by itself, and a mouse does not. */
function panByDragging({ sheet, viewport }) {
  sheet.addEventListener("pointerdown", ({ pointerId }) => sheet.setPointerCapture(pointerId));
  sheet.addEventListener("pointermove", ({ pointerType, buttons, movementX, movementY }) => {
    if (pointerType === "mouse" && buttons === 1) viewport.scrollBy(-movementX, -movementY);
  });
}
