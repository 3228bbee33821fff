/** Fetching a map in tiles, whose answer comes as lines of JSON. */

import { bytesIn } from "../../lib/data.js";
import { json, unreachable } from "../../server/api.js";
import { checkLabels, SALIENCY, scalePath } from "../map.js";

// In the URL, `tiles` also lifts the limit on the file's size.
export const TILED = `${SALIENCY}?tiles=true`;

/** Gives the `path`, the `fields`, the `answer`, its `pieces`, and the `palette` to draw them in. */
export async function loadTiledMap(side, fields, signal, onProgress) {
  const response = await side.open(TILED, { ...fields, format: "pyramid" }, signal);
  const map = { path: TILED, fields, pieces: [] };
  for await (const { progress, answer, piece, error, end } of documentsIn(response)) {
    signal.throwIfAborted();
    if (error) throw new Error(error.detail);
    if (progress) onProgress(progress);
    if (answer) map.answer = answer;
    if (piece) {
      const [image, heat] = [piece.image_jpeg, piece.heatmap_png].map(
        (text) => new Blob([bytesIn(text)]),
      );
      map.pieces.push({ factor: piece.factor, box: piece.box, image, heat });
    }
    if (end) {
      side.check(map.answer.sha256);
      checkLabels(map.answer, side.model.labels);
      return { ...map, palette: await json(`${scalePath(map.answer.sign)}.json`, { signal }) };
    }
  }
  return unreachable(new Error("The answer broke off."));
}

async function* documentsIn(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(unreachable);
    if (done) return;
    const lines = value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}
