/** Answers side by side: with and without the erased part, or those of two models. */

import { fill, h, svg } from "../lib/dom.js";
import { percent } from "../lib/format.js";
import { successive, unlessAborted } from "../lib/tasks.js";
import { bar } from "../widgets/bar.js";
import { onSettled } from "../widgets/commit.js";
import { field, select } from "../widgets/fields.js";
import { failure, loading, warnings } from "../widgets/notices.js";
import { areaOf, clipped, totalArea } from "./erasing/boxes.js";
import { layer, pathOf } from "./erasing/outline.js";
import { erasureOf } from "./fields.js";
import { hasMasks, loadMask } from "./mask.js";
import { askAbout, isAsked } from "./predictions.js";
import { ask } from "./question.js";
import { loadRows } from "./rows.js";

const FILLS = [
  ["mean", "Mean colour"],
  ["blur", "Blur"],
  ["road", "Surroundings"],
  ["black", "Black"],
  ["white", "White"],
];

export const hasComparison = ({ sides }, { shape }) => sides.length > 1 || shape.length > 0;

/** `onOutcome` gets a sentence on what erasing did to the thing asked about, or null. */
export function comparison(subject, signal, onOutcome) {
  const { task, sides } = subject;
  const nextSignal = successive(signal);
  const [heading, tables, settings] = [h("h2.eyebrow"), h("div.stack"), erasureSettings()];
  const element = h("div.stack.comparison", { tabindex: -1 }, heading, tables, settings.element);

  function show(question) {
    const [current, isErased] = [nextSignal(), question.shape.length > 0];
    element.hidden = !hasComparison(subject, question);
    onOutcome(isErased ? "Asking the model…" : null);
    if (element.hidden) return fill(tables);
    settings.show(question);
    const measure = question.box ? "Share of the region" : task.measure;
    fill(heading, isErased ? `${measure}, before and after` : measure);
    // The old figures are hidden by the style sheet, and the old table keeps their room.
    tables.ariaBusy = "true";
    if (!tables.querySelector("table")) fill(tables, loading("Asking the model…"));

    async function load() {
      const plans = isErased
        ? await Promise.all(sides.map((side) => erasedPlan(side, subject, question)))
        : [modelsPlan(subject)];
      current.throwIfAborted();
      const loads = plans.map(({ columns }) => loadRows(subject, columns, question));
      return { plans, rows: await Promise.all(loads) };
    }

    function done({ plans, rows }) {
      tables.ariaBusy = null;
      fill(
        tables,
        plans.map((plan, n) => [table(plan, rows[n], task, question), plan.notes]),
      );
      if (isErased) onOutcome(outcome(plans, rows, task, question));
    }

    function failed(error) {
      tables.ariaBusy = null;
      fill(
        tables,
        failure(error, () => show(question)),
      );
      onOutcome(isErased ? error.message : null);
    }

    unlessAborted(current, load(), done, failed);
  }

  return { element, show };
}

/** A plan has a table's `columns`, and may have a `caption` and `notes`. */
function modelsPlan(subject) {
  const heading = (side) => [hasMasks(subject) && thumbnail(subject, side), side.model.name];
  return { columns: subject.sides.map((side) => ({ side, erasure: {}, heading: heading(side) })) };
}

async function erasedPlan(side, subject, { shape, fill: filler, place }) {
  const column = (name, erasure, part) => ({
    side,
    erasure,
    heading: [thumbnail(subject, side, erasure, part), name],
  });
  const erased = erasureOf(shape, filler);
  const columns = [column("Before", {}, []), column("Erased", erased, shape)];
  const caption = subject.sides.length > 1 ? side.model.name : null;
  const seen = totalArea(clipped(shape, side.seen));
  if (!seen) {
    return {
      caption,
      columns,
      notes: warnings(["The erased part is cropped away before the model sees it."]),
    };
  }
  const random = { ...erased, control: true, seed: place };
  const control = await side.control(random);
  const share = percent(seen / areaOf(side.seen));
  const overlap =
    control.overlap > 0 && ` It overlaps the erased part by ${percent(control.overlap)}.`;
  const notes = h(
    "small",
    {},
    `${share} of what the model sees is erased. Random erases the same shape elsewhere: ` +
      "the part matters only if erasing it does more than that.",
    overlap,
  );
  return { caption, columns: [...columns, column("Random", random, control.boxes)], notes };
}

function thumbnail(subject, side, erasure = {}, shape = []) {
  const [{ frame }, photo] = [side, h("img", { src: side.original, alt: "" })];
  const element = h("span.thumbnail", {}, photo, layer(frame, svg("path", { d: pathOf(shape) })));
  // The table's figures fail for the same reason as a mask, and say why.
  loadMask(subject, side, erasure).then(
    (mask) => mask && photo.after(mask),
    () => {},
  );
  element.style.setProperty("--shape", frame[2] / frame[3]);
  return element;
}

function table({ caption, columns }, rows, task, question) {
  const cell = (found) =>
    h("td", {}, textOf(found, task), found?.share != null && bar(found.share));

  function row({ name, swatch, own, cells }) {
    const pressed = String(Boolean(own) && isAsked(own, task, question));
    const attributes = {
      type: "button",
      "aria-pressed": pressed,
      "data-key": `${caption} ${name}`,
    };
    const onclick = () => askAbout(own, task, question);
    const heading = own
      ? h("button.name", { ...attributes, onclick }, swatch, name)
      : h("span.name", {}, swatch, name);
    return h("tr", {}, h("th", { scope: "row" }, heading), cells.map(cell));
  }

  return h(
    "table",
    {},
    caption && h("caption.name", {}, caption),
    h(
      "thead",
      {},
      h(
        "tr",
        {},
        h("td"),
        columns.map(({ heading }) => h("th", { scope: "col" }, heading)),
      ),
    ),
    h("tbody", {}, rows.map(row)),
  );
}

function textOf(found, task) {
  if (found) return task.figure(found);
  return task.asks("detection") ? "none" : "n/a";
}

function outcome(plans, rows, task, question) {
  const asked = rows.map((each) => each.find(({ own }) => own && isAsked(own, task, question)));
  if (!asked[0]) return null;
  const where = question.box ? " in the region" : "";
  const name = task.asks("box") ? `Area of ${asked[0].name}${where}` : asked[0].name;
  const figures = asked.map((row) => row?.cells.map((found) => textOf(found, task)));
  if (plans.length > 1) {
    const change = (n) => (asked[n]?.cells.some(Boolean) ? figures[n].slice(0, 2) : ["n/a"]);
    const changes = plans.map(({ caption }, n) => `${change(n).join(" → ")} by ${caption}`);
    return `${name}: ${changes.join(", and ")}.`;
  }
  const [before, erased, random] = figures[0];
  const control = random ? `, and ${random} with a random part` : ", where the model does not look";
  return `${name}: ${before} before, ${erased} after erasing${control}.`;
}

function erasureSettings() {
  let question;
  const filler = onSettled(select(FILLS, ""), (value) => ask({ fill: value }));
  const unerased = h("input", {
    type: "checkbox",
    onchange: () => ask({ unerased: unerased.checked || null }),
  });
  const onclick = () => ask({ place: question.place + 1 });
  const element = h(
    "div.stack",
    {},
    h(
      "div.row.filling",
      {},
      field("Fill with", filler),
      h("button", { type: "button", onclick }, "Another random part"),
    ),
    h("label.chip", {}, unerased, "Show the maps from before erasing"),
  );
  return {
    element,
    show(next) {
      question = next;
      element.hidden = !question.shape.length;
      unerased.checked = question.unerased;
      // An address may name any colour.
      if (![...filler.options].some(({ value }) => value === question.fill))
        filler.add(new Option(question.fill, question.fill));
      filler.value = question.fill;
    },
  };
}
