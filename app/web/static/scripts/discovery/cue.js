/** One cue of a discovery, and all of the images that have it. */

import { onceFinished } from "../batches/finished.js";
import { framed } from "../batches/frame.js";
import { gallery } from "../batches/gallery/gallery.js";
import { h } from "../lib/dom.js";
import { link } from "../lib/route.js";
import { failure } from "../widgets/notices.js";
import { terms } from "../widgets/terms.js";
import { cueCard } from "./card.js";

export const cueView = (context) => framed(context, (own) => cueBody(own, context.cue));

function cueBody(context, id) {
  if (context.evaluation.analysis !== "discover") throw new Error("Only a discovery has cues.");
  const href = link(`/batches/${context.evaluation.id}`, { at: `cue-${id}`, y: 16 });
  return onceFinished(
    context,
    "cues",
    h("p", {}, h("a", { href }, "All cues")),
    ({ cues }, shared) => {
      const cue = cues.find((each) => each.id === id);
      if (!cue) return { element: failure(new Error(`This discovery has no cue ${id}.`)) };
      const images = gallery({ ...context, evaluation: shared.evaluation, cue });
      const hint = terms("Cue", "Flip", "Effect");
      const aside = h("div.stack", {}, cueCard(cue, { ...shared, isOpen: true }), hint);
      return { element: h("div.browser", {}, aside, images.element), update: images.update };
    },
  );
}
