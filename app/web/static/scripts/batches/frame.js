/** What every view of one evaluation has: its overview, and its status, followed until it ends. */

import { fill, h } from "../lib/dom.js";
import { go, link } from "../lib/route.js";
import { successive } from "../lib/tasks.js";
import { json, request } from "../server/api.js";
import { evaluationPath, loadRefusals } from "../server/catalog.js";
import { failure } from "../widgets/notices.js";
import { overview } from "./overview.js";
import { linkWithReturn } from "./returning.js";
import { hasResult, isUnfinished, onReturn, poll, titleOf } from "./status.js";

const GONE = "There is no such batch. It may have been deleted, or belong to another API key.";

/** Leaves the files out of its options, since findings can be megabytes. */
export const BRIEFLY = { Prefer: "return=minimal" };

export async function loadEvaluation(id, signal) {
  try {
    return await json(evaluationPath(id), { signal, headers: BRIEFLY });
  } catch (error) {
    throw error.status === 404 ? Object.assign(new Error(GONE), { isGone: true }) : error;
  }
}

/**
 * `makeBody({catalog, evaluation, signal, recheckStatus, showLead})` gives `{element, show, update}`.
 * `show` gets each later status. A body calls `recheckStatus` if the server lacks something that it
 * had, and gives `showLead` its verdict and the next steps. Each status also has `refused`: the
 * analyses that do not suit the batch's model, and so are no next step.
 */
export async function framed({ catalog, id, signal: viewSignal }, makeBody) {
  const first = await loadEvaluation(id, viewSignal);
  const refused = catalog.models.includes(first.model)
    ? await loadRefusals("analyses", first.model, viewSignal)
    : new Map();
  let evaluation = { ...first, refused };
  let isDeleting = false;
  const gone = new AbortController();
  const signal = AbortSignal.any([viewSignal, gone.signal]);
  const nextSignal = successive(signal);
  const head = overview(evaluation, { onChange: show, recheckStatus: follow, deleteBatch, signal });
  const body = makeBody({
    catalog,
    evaluation,
    signal,
    recheckStatus: follow,
    showLead: head.showLead,
  });
  const trouble = h("div");
  const element = h("div.evaluation.stack", {}, head.element, trouble, body.element);

  function show(next) {
    if (isUnfinished(next) && !isUnfinished(evaluation)) return; // A poll that Cancel overtook.
    evaluation = { ...next, refused };
    document.title = `${titleOf(evaluation)} · Gradsight`;
    fill(trouble);
    head.show(evaluation);
    body.show(evaluation);
  }

  function follow() {
    const current = nextSignal();
    const step = async () => (show(await loadEvaluation(id, current)), isUnfinished(evaluation));
    poll(step, onError, current);
  }

  /** A poll that finds the batch gone meanwhile is no failure, and nor is an earlier deletion. */
  async function deleteBatch() {
    isDeleting = true;
    try {
      await request(evaluationPath(id), { method: "DELETE", signal });
    } catch (error) {
      isDeleting = error.status === 404;
      if (!isDeleting) throw error;
    }
    go(link("/batches"), { replace: true });
  }

  function onError(error) {
    if (isDeleting) return;
    if (error.isGone) {
      gone.abort();
      fill(element, failure(error), h("p", {}, h("a", { href: link("/batches") }, "Your batches")));
      return;
    }
    const text = error.mayPass ? `${error.message} This page keeps trying.` : error.message;
    if (trouble.textContent !== text) fill(trouble, failure(new Error(text)));
  }

  head.show(evaluation);
  if (isUnfinished(evaluation)) follow();
  onReturn(follow, signal);
  return { title: titleOf(evaluation), element, update: body.update };
}

/** A batch that has only its images has no tabs. */
export function tabs(evaluation, shown) {
  const { id } = evaluation;
  const tab = (name, path) =>
    h("a", { href: link(path), "aria-current": name === shown && "page", "data-key": name }, name);
  const links = [tab("Result", `/batches/${id}`), tab("Images", `/batches/${id}/images`)];
  const report = linkWithReturn("a", `/batches/${id}/report`, {}, {}, "Full report");
  return hasResult(evaluation) && h("nav.tabs", { "aria-label": "Batch" }, links, report);
}
