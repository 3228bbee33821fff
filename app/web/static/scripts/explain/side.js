/** One model's view of the image. Two of these stand side by side when models are compared. */

import { loadedImage, toDataUrl } from "../lib/data.js";
import { successive } from "../lib/tasks.js";
import { nameOf } from "../server/catalog.js";
import { callsAbout } from "./calls.js";
import { clipped, totalArea } from "./erasing/boxes.js";
import { boxField } from "./fields.js";
import { inputsField } from "./inputs/values.js";
import { takesVolumes } from "./tasks.js";

/**
 * `frame` is the upright image's box, and `seen` the part of it that the model is given. An erasure
 * is the API's `{erase, fill}`, or `{}`. `given` are the fields that go with every question: the
 * further `inputs`, and an embedding's `reference` or `text`.
 */
export async function loadSide(image, model, inputs, signal) {
  const { post, send } = callsAbout(image, model, signal);
  const verbs = { post, send, predict, defaultTarget, control, photo, mask, compareWith, turnTo };
  const side = { image, model, given: { inputs: inputsField(inputs, model) }, ...verbs };
  const nextSignal = successive(signal);
  const whole = { signal, promises: new Map() };
  let erased = { signal, promises: new Map() };

  /** The table and each map ask for the same, and share one request. A failure is not kept. */
  function shared(path, fields, load) {
    const { promises, signal: until } = fields.erase ? erased : whole;
    const key = JSON.stringify([path, fields]);
    if (!promises.has(key)) {
      promises.set(key, load(path, fields, until));
      promises.get(key).catch(() => promises.delete(key));
    }
    return promises.get(key);
  }

  /** Gives up what was asked about another erasure, so that quick strokes build no queue. */
  function turnTo(erasure) {
    const key = JSON.stringify(erasure);
    if (key !== erased.key) erased = { key, signal: nextSignal(), promises: new Map() };
  }

  function answer(fields) {
    return shared("v1/predict", { ...fields, ...side.given }, post);
  }

  /** The predictions, each with its `name`, its `place` in the list, any `match`, and a `share`. */
  async function predict(fields) {
    const { predictions, matches } = await answer(fields);
    const counted = fields.box ? clipped([JSON.parse(fields.box)], side.seen) : [side.seen];
    const all = described(predictions, model, takesVolumes(model) ? null : totalArea(counted));
    return all.map((found) => ({ ...found, match: matches?.[found.place] }));
  }

  /** The class that the server explains for a segmenter that is asked about none. */
  async function defaultTarget(box) {
    return (await answer(boxField(box))).default_target;
  }

  /** The `boxes` and `overlap` of the random part that an erasure with `control` stands for. */
  async function control(erasure) {
    return (await answer(erasure)).control;
  }

  /** The address of the picture that the model is given. */
  async function photo(erasure) {
    if (!erasure.erase) return side.original;
    return shared("v1/preview", erasure, (...call) => send(...call).then(addressOf));
  }

  /** The address of a segmenter's picture of each pixel's class. */
  async function mask(erasure) {
    return `data:image/png;base64,${(await answer(erasure)).mask_png}`;
  }

  /** `other` is `{reference}` or `{text}`. One that the server refuses changes nothing. */
  async function compareWith(other) {
    side.predictions = await predict(other);
    Object.assign(side.given, other);
  }

  const [preview, { warnings }] = await Promise.all([send("v1/preview", {}), answer({})]);
  side.original = await addressOf(preview);
  // A volume's picture is its middle slice, and nothing is drawn on that.
  const isVolume = takesVolumes(model);
  const { width, height } = isVolume ? await loadedImage(side.original) : preview.header("Image");
  side.frame = [0, 0, width, height];
  side.seen = isVolume ? side.frame : seenIn(side.frame, preview.header("Region"));
  side.predictions = await predict({});
  return Object.assign(side, { warnings });
}

/** `area` is what a segmenter's shares are of, or null for none. */
export function described(predictions, { labels }, area) {
  return predictions.map((found, place) => ({
    ...found,
    place,
    name: found.box ? `${found.label} (${place})` : nameOf(labels, found.index),
    share: found.area === undefined ? found.probability : area && found.area / area,
  }));
}

/** The picture is loaded once first, so that it appears at once wherever it is used. */
export const addressOf = async ({ content }) => (await loadedImage(await toDataUrl(content))).src;

function seenIn(frame, { left, top, width, height }) {
  // A side is negative if the model's input is flipped along it.
  const [x, y] = [left + Math.min(width, 0), top + Math.min(height, 0)];
  const box = [x, y, x + Math.abs(width), y + Math.abs(height)];
  return clipped([box.map(Math.round)], frame)[0] ?? frame;
}
