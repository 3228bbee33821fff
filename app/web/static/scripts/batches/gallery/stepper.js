/** For an image that was opened from a gallery: going on to its neighbours there. */

import { fill, h } from "../../lib/dom.js";
import { count } from "../../lib/format.js";
import { current, go, link, parsed } from "../../lib/route.js";
import { unlessAborted } from "../../lib/tasks.js";
import { json } from "../../server/api.js";
import { evaluationPath } from "../../server/catalog.js";
import { imageParams } from "../returning.js";
import { hasResult } from "../status.js";
import { PAGE, queryOf, readSelection } from "./selection.js";
import { isMeasured } from "./tile.js";

const GALLERY = /^\/batches\/(?<id>\w+)(?<part>\/images|\/cues\/(?<cue>[\w-]+))?$/;
const MARGIN = 20; // Images fetched on either side, since failed ones are skipped.
const KEPT = ["model", "beside", "maps", "seed", "robustness", "fill"]; // They suit any image.

/** The gallery's filters and order are in the address's `back`. Without one, this gives null. */
export function stepper(catalog, evaluation, signal) {
  const { back = "", position, scored } = current().params;
  const gallery = parsed(back);
  const { id, part, cue: cueId } = gallery.path.match(GALLERY)?.groups ?? {};
  if (!id || id !== evaluation?.id || (hasResult(evaluation) && !part)) return null;

  const cue = cueId && { id: cueId, class_index: scored };
  const selection = readSelection(gallery.params, { evaluation, catalog, cue });
  const [previous, next, place] = [button("Previous image"), button("Next image"), h("span.soft")];
  const element = h("nav.row.pager", { "aria-label": "Images" }, previous, place, next);

  function done({ total, images, offset }) {
    const own = images.findIndex((image) => image.position === Number(position));
    element.hidden = own < 0;
    fill(place, `${count(offset + own + 1)} of ${count(total)}`);
    lead(previous, images.slice(0, own).findLast(isMeasured));
    lead(next, images.slice(own + 1).find(isMeasured));

    function lead(control, image) {
      if (!image) return;
      control.ariaDisabled = "false";
      control.addEventListener("click", () => open(image, offset + images.indexOf(image)));
    }
  }

  /** It replaces this image in the history, so that one Back leads to the gallery. */
  function open(image, rank) {
    const where = { page: Math.floor(rank / PAGE) + 1, at: `image-${image.position}` };
    const kept = KEPT.map((name) => [name, current().params[name]]);
    const params = {
      ...imageParams(evaluation, { ...image, target: cue?.class_index ?? image.target }),
      ...Object.fromEntries(kept),
      back: link(gallery.path, { ...gallery.params, ...where }),
    };
    go(link("/", params), { replace: true });
  }

  /** The image's place is asked for, since it moves while the batch runs. */
  async function neighbours() {
    const list = (more) =>
      json(`${evaluationPath(id)}/images?${queryOf(selection, more)}`, { signal });
    const { located } = await list({ limit: 1, locate: position });
    const offset = Math.max(0, located - MARGIN);
    return { ...(await list({ offset, limit: 2 * MARGIN + 1 })), offset };
  }

  unlessAborted(signal, neighbours(), done, (error) => fill(place, error.message));
  return element;
}

const button = (label) =>
  h("button", { type: "button", "data-key": label, "aria-disabled": "true" }, label);
