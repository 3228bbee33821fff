/** One model's view of the image. Two of these stand side by side when models are compared. */

import { loadedImage, toDataUrl } from "../lib/data.js";
import { successive } from "../lib/tasks.js";
import { json, request, unreachable } from "../server/api.js";
import { nameOf } from "../server/catalog.js";
import { clipped, totalArea } from "./erasing/boxes.js";

/**
 * `frame` is the upright image's box, and `seen` the part of it that the model is given. An erasure
 * is the API's `{erase, fill}`, or `{}`. `reference` is a `{vector, sha256}`.
 */
export async function loadSide(image, model, signal) {
  const verbs = { post, send, predict, control, photo, mask, compareWith, turnTo };
  const side = { image, model, reference: null, ...verbs };
  const nextSignal = successive(signal);
  const whole = { signal, promises: new Map() };
  let erased = { signal, promises: new Map() };

  /** The JSON answer of a route about this image and model. */
  async function post(path, fields, until = signal) {
    const answer = await json(path, { fields: withOwn(fields), signal: until });
    check(answer.sha256);
    return answer;
  }

  /** The same for a file: `{content, header}`, where `header(name)` reads one that holds JSON. */
  async function send(path, fields, until = signal) {
    const response = await request(path, { fields: withOwn(fields), signal: until });
    check(response.headers.get("Gradsight-Sha256"));
    const header = (name) => JSON.parse(response.headers.get(`Gradsight-${name}`));
    return { content: await response.blob().catch(unreachable), header };
  }

  function withOwn(fields) {
    return { ...(!fields.images && { image: image.file }), model: model.name, ...fields };
  }

  /** Otherwise "before" and "after" could come from two models. */
  function check(sha256) {
    if (sha256 === model.sha256) return;
    throw new Error(
      `The server now has other weights under the name ${model.name}. Reload the page.`,
    );
  }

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
    const reference = side.reference && JSON.stringify(side.reference);
    return shared("v1/predict", { ...fields, reference }, post);
  }

  /** The predictions, each with its `name`, its `place` in the list, any `match`, and a `share`. */
  async function predict(fields) {
    const { predictions, matches } = await answer(fields);
    const counted = fields.box ? clipped([JSON.parse(fields.box)], side.seen) : [side.seen];
    return predictions.map((found, place) => ({
      ...found,
      place,
      match: matches?.[place],
      name: found.box ? `${found.label} (${place})` : nameOf(model.labels, found.index),
      share: found.area === undefined ? found.probability : found.area / totalArea(counted),
    }));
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

  async function compareWith({ vector, sha256 }) {
    side.reference = { vector, sha256 };
    side.predictions = await predict({});
  }

  const [preview, { warnings }] = await Promise.all([send("v1/preview", {}), answer({})]);
  const { width, height } = preview.header("Image");
  side.frame = [0, 0, width, height];
  side.seen = seenIn(side.frame, preview.header("Region"));
  side.original = await addressOf(preview);
  side.predictions = await predict({});
  return Object.assign(side, { warnings });
}

/** The picture is loaded once first, so that it appears at once wherever it is used. */
export const addressOf = async ({ content }) => (await loadedImage(await toDataUrl(content))).src;

function seenIn(frame, { left, top, width, height }) {
  // A side is negative if the model's input is flipped along it.
  const [x, y] = [left + Math.min(width, 0), top + Math.min(height, 0)];
  const box = [x, y, x + Math.abs(width), y + Math.abs(height)];
  return clipped([box.map(Math.round)], frame)[0] ?? frame;
}
