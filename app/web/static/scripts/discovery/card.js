/** One cue: its sentence, its crops, its signs of a shortcut and its effects. */

import { findingSteps, step } from "../batches/next.js";
import { imageLink } from "../batches/returning.js";
import { badge } from "../batches/status.js";
import { h } from "../lib/dom.js";
import { count, counted } from "../lib/format.js";
import { link } from "../lib/route.js";
import { effectOf, isReliedOn, verdictBadge } from "./effects.js";

/** `isOpen` says that the cue's own view shows it, which needs no link to itself. */
export function cueCard(cue, { evaluation, thumbnails, isOpen = false }) {
  const { id, images, in_class: inClass, class_images: classImages, signs, together } = cue;
  const href = link(`/batches/${evaluation.id}/cues/${id}`);
  const header = h(
    "header",
    {},
    h("h3.name", {}, `${id} · for `, h("bdi", {}, cue.class)),
    h(
      "div.row",
      {},
      verdictBadge(cue.verdict, cue.suspect),
      cue.suspect && badge("suspected shortcut", "fail"),
    ),
  );
  const spread =
    `It is in ${count(inClass)} of the class’s ${counted(classImages, "image")}, and in ` +
    `${counted(images - inClass, "other")}. Click a crop to see its image without it.`;
  return h(
    "article.card.stack.cue",
    { "aria-label": `Cue ${id}`, "data-place": `cue-${id}`, tabindex: -1 },
    header,
    isReliedOn(cue) && cue.sentence && h("p.sentence", {}, cue.sentence),
    crops(cue, { evaluation, thumbnails }),
    h("p.soft", {}, spread),
    signs.length > 0 &&
      h(
        "ul.signs",
        {},
        signs.map(({ text }) => h("li", {}, text)),
      ),
    (together || !isReliedOn(cue)) && h("p.soft", {}, cue.reason),
    h(
      "dl.effects",
      {},
      trials("Its effect where it is pasted", cue.paste),
      trials("Its effect where it is removed", cue.removal),
      together && trials(`Together with ${together.cues.join(", ")}`, together[together.repeated]),
    ),
    h(
      "div.row",
      {},
      isReliedOn(cue) && findingSteps(evaluation, id),
      !isOpen && step(`Its ${counted(images, "image")}`, href),
    ),
  );
}

/** Each leads to its image, with the cue erased. */
export function crops({ id, examples, class_index: target }, { evaluation, thumbnails }) {
  function crop({ position, name, box }) {
    const attributes = { "aria-label": `Erase ${id} from ${name}`, title: `Erase it from ${name}` };
    const picture = thumbnails.picture("img", position, { box, crop: true });
    return imageLink("a", evaluation, { position, name, target, box }, attributes, picture);
  }

  return h("div.crops", {}, examples.map(crop));
}

function trials(title, found) {
  const flips = `It decided the prediction in ${found.flips} of ${counted(found.trials, "trial")}.`;
  const details = h("dd", {}, effectOf(found), found.trials > 0 && h("small", {}, flips));
  return h("div", {}, h("dt", {}, title), details);
}
