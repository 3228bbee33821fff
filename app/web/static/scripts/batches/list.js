/** The caller's evaluations, newest first. */

import { fill, h } from "../lib/dom.js";
import { moment } from "../lib/format.js";
import { change, link } from "../lib/route.js";
import { successive } from "../lib/tasks.js";
import { json, request } from "../server/api.js";
import { evaluationPath } from "../server/catalog.js";
import { action, failure, loading } from "../widgets/notices.js";
import { BRIEFLY } from "./frame.js";
import {
  activityOf,
  isUnfinished,
  kindOf,
  modelsOf,
  onReturn,
  poll,
  statusBadge,
  titleOf,
} from "./status.js";

const PAGE = 8;

/** In the address, `after` has the last id of each page that leads to this one. */
export function batchList(signal) {
  const body = h("div.stack", {}, loading("Loading…"));
  const nextSignal = successive(signal);
  let [trail, drawn] = [[], null];

  /** Resolves once the list has been drawn, and goes on while a batch in it is unfinished. */
  function follow() {
    const current = nextSignal();
    const query = new URLSearchParams({ limit: PAGE });
    if (trail.length) query.set("after", trail.at(-1));

    return new Promise((resolve) => {
      async function step() {
        const page = await json(`v1/evaluations?${query}`, { signal: current, headers: BRIEFLY });
        const state = JSON.stringify([trail, page]);
        if (state !== drawn) draw(page);
        drawn = state;
        resolve();
        return page.evaluations.some(isUnfinished);
      }

      function onError(error) {
        drawn = null;
        fill(body, failure(error), trail.length > 0 && turn("Newest", []));
        resolve();
      }

      poll(step, onError, current);
    });
  }

  function draw({ evaluations, next, damaged = [] }) {
    const items = [...evaluations.map(item), ...damaged.map((id) => damagedItem(id, follow))];
    const nothing = trail.length ? "There are no older batches." : "No batches yet.";
    const buttons = [
      trail.length > 0 && turn("Newer", trail.slice(0, -1)),
      next && turn("Older", [...trail, next]),
    ];
    fill(
      body,
      items.length ? h("ul.history", {}, items) : h("p.empty", {}, nothing),
      h("div.row", {}, buttons),
    );
  }

  function update({ after = "" }) {
    trail = after.match(/[0-9a-f]{32}/g) ?? [];
    return follow();
  }

  onReturn(follow, signal);
  return { element: h("section.stack", {}, h("h2.eyebrow", {}, "Your batches"), body), update };
}

function turn(label, trail) {
  const onclick = () => change({ after: trail.join(".") || null });
  return h("button", { type: "button", "data-key": label, onclick }, label);
}

function item(evaluation) {
  const { id, name, progress, methods } = evaluation;
  const what = [name && kindOf(evaluation), methods.join(", ")].filter(Boolean);
  const card = h(
    "a.card",
    { href: link(`/batches/${id}`), "data-key": id, "data-place": id },
    h("header", {}, h("b.name", {}, titleOf(evaluation)), statusBadge(evaluation)),
    h("small", {}, what.join(" · ")),
    h("small", {}, `${moment(evaluation.created_at)} · ${modelsOf(evaluation)}`),
    isUnfinished(evaluation) && [
      h("progress", { value: progress.done, max: progress.total, "aria-label": "Progress" }),
      h("small", {}, activityOf(evaluation)),
    ],
  );
  return h("li", {}, card);
}

function damagedItem(id, onDeleted) {
  const errors = h("div");

  async function remove() {
    if (!confirm("Delete this batch, with its images and results?")) return;
    await request(evaluationPath(id), { method: "DELETE" });
    await onDeleted();
  }

  const about = `The files of the batch ${id} are damaged. Restore its folder, or delete it.`;
  const button = action("Delete", remove, errors, { class: "danger" });
  return h("li.card.stack", {}, h("small", {}, about), button, errors);
}
