/** Showing a pyramid of pieces. Only those in view are decoded, at the scale that the zoom needs. */

import { fill, h } from "../../lib/dom.js";
import { clipped } from "../erasing/boxes.js";

/** Keeps the stage's sheet filled until the signal is aborted. The first piece holds everything. */
export function showPieces({ sheet, viewport }, { pieces, palette }, signal) {
  const [, , width, height] = pieces[0].box;
  const shown = new Map();

  function refresh() {
    const [whole, view] = [sheet, viewport].map((each) => each.getBoundingClientRect());
    const scale = width / whole.width; // The image's pixels for each of the page's.
    const inView = [
      view.left - whole.left,
      view.top - whole.top,
      view.right - whole.left,
      view.bottom - whole.top,
    ].map((edge) => edge * scale);
    const isSharp = ({ factor }) => factor <= Math.max(1, scale / devicePixelRatio);
    const factor = pieces.find(isSharp)?.factor;
    const isWanted = (piece) =>
      piece === pieces[0] || (piece.factor === factor && clipped([piece.box], inView).length > 0);
    for (const piece of pieces) {
      if (!isWanted(piece)) {
        shown.get(piece)?.remove();
        shown.delete(piece);
      } else if (!shown.has(piece)) {
        shown.set(piece, sheet.appendChild(pieceElement(piece, palette, [width, height])));
      }
    }
  }

  fill(sheet);
  const observer = new ResizeObserver(refresh);
  observer.observe(sheet);
  viewport.addEventListener("scroll", refresh, { signal });
  signal.addEventListener("abort", () => observer.disconnect());
}

function pieceElement(piece, palette, size) {
  const element = h("div.piece", { "data-factor": piece.factor });
  const [left, top, right, bottom] = piece.box.map((edge, side) => (100 * edge) / size[side % 2]);
  element.style.inset = `${top}% ${100 - right}% ${100 - bottom}% ${left}%`;
  Promise.all([drawn("canvas.photo", piece.image), drawn("canvas.overlay", piece.heat)]).then(
    ([photo, heat]) => fill(element, photo, coloured(heat, palette)),
  );
  return element;
}

async function drawn(selector, blob) {
  const picture = await createImageBitmap(blob);
  const canvas = h(selector, { width: picture.width, height: picture.height });
  canvas.getContext("2d", { willReadFrequently: true }).drawImage(picture, 0, 0);
  picture.close();
  return canvas;
}

/** Replaces each gray level with the server's colour for it. `palette` is flat RGBA. */
function coloured(canvas, palette) {
  const context = canvas.getContext("2d");
  const pixels = context.getImageData(0, 0, canvas.width, canvas.height);
  const [colours, target] = [Uint8Array.from(palette), pixels.data].map(
    ({ buffer }) => new Uint32Array(buffer),
  );
  for (let at = 0; at < target.length; at++) target[at] = colours[pixels.data[4 * at]];
  context.putImageData(pixels, 0, 0);
  return canvas;
}
