/** The part of a batch that exists only once it has succeeded, such as a discovery's findings. */

import { fill, h } from "../lib/dom.js";
import { unlessAborted } from "../lib/tasks.js";
import { json } from "../server/api.js";
import { evaluationPath } from "../server/catalog.js";
import { failure, loading } from "../widgets/notices.js";
import { thumbnailLoader } from "./gallery/thumbnails.js";
import { isUnfinished } from "./status.js";

/**
 * A body for `framed`, with `head` above it. Once the batch's `route` has an answer,
 * `makeParts(answer, {evaluation, thumbnails})` gives `{lead, placedWarning, element, update}`.
 */
export function onceFinished(context, route, head, makeParts) {
  const { signal, recheckStatus, showLead } = context;
  const [body, errors] = [h("div.stack"), h("div")];
  const thumbnails = thumbnailLoader(context.evaluation, onThumbnailError, signal);
  let [evaluation, params, parts, loaded] = [context.evaluation, null, null, null];

  function load() {
    fill(errors);
    fill(body, loading("Loading the result…"));
    const asked = json(`${evaluationPath(evaluation.id)}/${route}`, { signal });
    return unlessAborted(signal, asked, done, (error) => fill(body, failure(error, reload)));
  }

  function done(answer) {
    parts = makeParts(answer, { evaluation, thumbnails });
    showLead(parts.lead, parts.placedWarning);
    fill(body, parts.element);
  }

  function onThumbnailError(error) {
    if (error.status === 404) recheckStatus();
    if (!errors.firstChild) fill(errors, failure(error, retryThumbnails));
  }

  function retryThumbnails() {
    fill(errors);
    thumbnails.retry(body);
  }

  const reload = () => (loaded = load().then(() => params && parts?.update?.(params)));

  function show(next) {
    evaluation = next;
    if (next.status === "succeeded") loaded ??= reload();
    else fill(body, h("p.empty", {}, whyNone(next)));
  }

  function update(next) {
    params = next;
    return parts ? parts.update?.(params) : loaded;
  }

  show(evaluation);
  return { element: h("div.stack", {}, head, errors, body), show, update };
}

function whyNone(evaluation) {
  return isUnfinished(evaluation)
    ? "The result appears here at the end. You can browse the images meanwhile, or leave this page."
    : "The batch ended before it had a result.";
}
