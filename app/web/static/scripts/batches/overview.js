/** An evaluation's heading, progress and actions. */

import { fill, h } from "../lib/dom.js";
import { moment } from "../lib/format.js";
import { link } from "../lib/route.js";
import { blob, json } from "../server/api.js";
import { evaluationPath } from "../server/catalog.js";
import { disclosure } from "../widgets/fields.js";
import { action, failure, warnings } from "../widgets/notices.js";
import { save } from "../widgets/save.js";
import { renaming } from "./renaming.js";
import { activityOf, isUnfinished, kindOf, modelsOf, statusBadge, titleOf } from "./status.js";

export function overview(evaluation, { onChange, recheckStatus, deleteBatch, signal }) {
  const { id, options } = evaluation;
  const path = evaluationPath(id);
  const state = h("span", { role: "status" });
  const [facts, activity, notices, errors] = [h("p.soft"), h("p"), h("div.stack"), h("div")];
  const meter = h("progress", { "aria-label": "Progress" });
  const heading = h("h1.name", { tabindex: -1 });
  const rename = renaming(heading, path, onChange, signal);
  const lead = h("div.stack");
  let [latest, remarked, placed] = [evaluation, null, null];

  /** A refusal most often means that the batch has ended, or has been deleted, somewhere else. */
  function checked(label, work, attributes) {
    const onRefusal = (error) => (recheckStatus(), Promise.reject(error));
    return action(label, () => work().catch(onRefusal), errors, attributes);
  }

  async function cancel() {
    onChange(await json(`${path}/cancel`, { method: "POST", signal }));
    heading.focus();
  }

  async function remove() {
    if (!confirm("Delete this batch, with its images and results?")) return;
    await deleteBatch();
  }

  function download(name, query = "") {
    const work = async () => save(await blob(`${path}/${encodeURIComponent(name)}${query}`), name);
    return checked(name, work, { class: "file" });
  }

  const fileButtons = evaluation.files.map((name) => download(name));
  const cancelButton = checked("Cancel", cancel);

  function show(next) {
    const { status, progress, error, name } = next;
    latest = next;
    const badge = statusBadge(next);
    if (state.textContent !== badge.textContent) fill(state, badge);
    fill(heading, titleOf(next));
    rename.show(name);
    const about = [
      name && kindOf(next),
      modelsOf(next),
      moment(next.created_at),
      "seed" in options && `seed ${options.seed}`,
      explained(options),
      options.sign,
    ];
    fill(facts, about.filter(Boolean).join(" · "));
    const stages = progress.stages?.running && progress.stages;
    const { total, done } = stages ? (stages.step ?? stages) : progress;
    [meter.max, meter.value] = [total, done];
    meter.hidden = cancelButton.hidden = !isUnfinished(next);
    for (const button of fileButtons) button.hidden = status !== "succeeded";
    activity.hidden = status === "succeeded";
    activity.className = next.waiting ? "notice info" : "soft";
    fill(activity, activityOf(next));

    const remarks = JSON.stringify([error, next.warnings, placed]);
    if (remarks === remarked) return; // Or an error would be read out again at every poll.
    remarked = remarks;
    fill(
      notices,
      error && failure(new Error(error)),
      warnings(next.warnings.filter((text) => text !== placed)),
    );
  }

  /** A view shows its verdict and next steps here. `warning` is one that it shows elsewhere. */
  function showLead(parts, warning = null) {
    placed = warning;
    fill(lead, parts);
    show(latest);
  }

  const again = h("a.button", { href: link("/batches", { source: id }) }, "Reuse the images");
  const actions = [
    cancelButton,
    rename.button,
    again,
    checked("Delete", remove, { class: "danger" }),
  ];
  const downloads = h(
    "div.row.downloads",
    { role: "group", "aria-label": "Download" },
    fileButtons,
    download("results.csv", "?excel=true"),
    download("results.jsonl"),
  );
  const notes = h("small.notes", {}, evaluation.notes.join(" "));
  const title = h("div.title", {}, h("div.row", {}, heading, state), rename.form, facts);
  const element = h(
    "section.card.stack.overview",
    { "data-place": "overview" },
    h("header", {}, title, h("div.row", {}, actions)),
    meter,
    activity,
    errors,
    lead,
    notices,
    h("footer", {}, disclosure("Files", downloads), parameters(evaluation), notes),
  );
  return { element, show, showLead };
}

/** What the maps are of, if that is not each image's best prediction. */
function explained({ target, versus, weights, detection }) {
  const named = (given) =>
    given === "truth"
      ? "the true class"
      : String(given)
          .replace(/^index:/, "#")
          .replace(/^label:/, "");
  if (weights) return "maps of a weighted sum of classes";
  if (detection) return `maps of detection ${detection}`;
  if (target == null && versus == null) return null;
  const contrast = versus == null ? "" : ` and not ${named(versus)}`;
  return `maps of ${named(target ?? "the prediction")}${contrast}`;
}

function parameters({ params }) {
  if (!Object.keys(params).length) return null;
  const line = ([name, values]) => {
    const pairs = Object.entries(values).map(([key, value]) => `${key}=${JSON.stringify(value)}`);
    return h("small", {}, h("code", {}, name), " ", pairs.join(", ") || "has none");
  };
  return disclosure("Parameters", h("div", {}, Object.entries(params).map(line)));
}
