/** The caller's evaluations, newest first. */

import { fill, h } from "../lib/dom.js";
import { moment } from "../lib/format.js";
import { link } from "../lib/route.js";
import { successive } from "../lib/tasks.js";
import { json } from "../server/api.js";
import { failure, loading } from "../widgets/notices.js";
import { badge, isUnfinished, poll, titleOf } from "./status.js";

const PAGE = 8;

export function batchList(signal) {
  const body = h("div.stack", {}, loading("Loading…"));
  const nextSignal = successive(signal);

  /** `trail` holds the `after` of each page that leads to this one. */
  function follow(trail) {
    const current = nextSignal();
    const query = new URLSearchParams({
      limit: PAGE,
      ...(trail.length && { after: trail.at(-1) }),
    });
    const turn = (label, to) =>
      h("button", { type: "button", "data-key": label, onclick: () => follow(to) }, label);
    let drawn;

    async function step() {
      const { evaluations, next } = await json(`v1/evaluations?${query}`, { signal: current });
      const state = JSON.stringify(
        evaluations.map(({ id, status, progress }) => [id, status, progress.done]),
      );
      if (state !== drawn) {
        fill(
          body,
          evaluations.length
            ? h("ul.history", {}, evaluations.map(item))
            : h("p.empty", {}, "No batches yet."),
          h(
            "div.row",
            {},
            trail.length > 0 && turn("Newer", trail.slice(0, -1)),
            next && turn("Older", [...trail, next]),
          ),
        );
      }
      drawn = state;
      return evaluations.some(isUnfinished);
    }

    function onError(error) {
      drawn = null;
      fill(body, failure(error));
    }

    poll(step, onError, current);
  }

  follow([]);
  return h("section.stack", {}, h("h2.eyebrow", {}, "Your batches"), body);
}

function item(evaluation) {
  const { id, status, progress, model, methods } = evaluation;
  const card = h(
    "a.card",
    { href: link(`/batches/${id}`), "data-key": id },
    h("header", {}, h("b", {}, titleOf(evaluation)), badge(status)),
    h("small", {}, `${moment(evaluation.created_at)} · ${model}`),
    h("small", {}, methods.join(", ")),
    isUnfinished(evaluation) &&
      h("progress", { value: progress.done, max: progress.total, "aria-label": "Progress" }),
  );
  return h("li", {}, card);
}
