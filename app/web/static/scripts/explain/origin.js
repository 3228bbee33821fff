/** For an image from a batch: the way back, and whether the maps on screen are the batch's own. */

import { returnAddress } from "../batches/returning.js";
import { h } from "../lib/dom.js";
import { link } from "../lib/route.js";
import { REFERENCE } from "./address.js";
import { mapKey } from "./fields.js";
import { readQuestion } from "./question.js";

export function originNotice(params, subject, question) {
  const { evaluation, sides } = subject;
  if (!evaluation) return null;
  const href = returnAddress(params, link(`/batches/${evaluation.id}`));
  const back = h("a", { href, "data-key": "back" }, "Back to the batch");
  const notice = (kind, ...parts) => h(`p.notice.${kind}`, {}, parts, " ", back);
  if (!evaluation.methods.length) return notice("info", "This image is from a batch.");
  if (evaluation.options.weights) {
    return notice(
      "warning",
      "The batch explained a weighted sum of classes, and these maps do not.",
    );
  }
  if (evaluation.options.erase) {
    return notice("warning", "The batch erased a region of each image, and these maps do not.");
  }

  const { position, name, scored } = params;
  const own = { evaluation: evaluation.id, position, name, scored, back: params.back };
  const drawn = (asked) => mapKey({ ...asked, axis: null }, asked.maps);
  const isItsSubject =
    sides[0].model.identity === evaluation.identity &&
    Boolean(subject.isTiled) === Boolean(evaluation.options.tiles) &&
    !["inputs", ...REFERENCE].some((part) => params[part]);
  if (isItsSubject && drawn(question) === drawn(readQuestion(own, subject))) {
    const which = sides.length > 1 ? `The maps by ${sides[0].model.name}` : "These maps";
    return notice("info", `${which} have the batch’s model, parameters, seed and class.`);
  }
  const restore = h("a", { href: link("/", own) }, "Show the batch’s maps");
  return notice("warning", "These are no longer the maps of the batch. ", restore, " ·");
}
