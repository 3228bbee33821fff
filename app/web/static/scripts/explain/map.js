/** A map, and the words and colours to read it by. */

import { loadedImage } from "../lib/data.js";
import { h } from "../lib/dom.js";
import { counted, figure } from "../lib/format.js";
import { nameOf } from "../server/catalog.js";
import { warnings } from "../widgets/notices.js";
import { bandShares, inputShares } from "./shares.js";
import { loadSlices } from "./slices.js";

export const SALIENCY = "v1/saliency";

/**
 * Gives the `path`, the `fields`, the server's `answer`, its `overlay` as an element, and a volume's
 * `slices`. `extras` are fields that change what the answer holds, and not the map.
 */
export async function loadMap(side, fields, extras, signal) {
  const answer = await side.post(SALIENCY, { ...fields, ...extras }, signal);
  const { labels } = side.model;
  checkLabels(answer, labels);
  const overlay = await loadedImage(`data:image/png;base64,${answer.overlay_png}`);
  overlay.className = "overlay";
  overlay.alt = `${answer.method} map for ${nameIn(labels, answer.target)}`;
  const slices = answer.slices && (await loadSlices(answer));
  return { path: SALIENCY, fields, answer, overlay, slices };
}

export function checkLabels({ target }, labels) {
  if (target.index < labels.length && target.label !== labels[target.index]) {
    throw new Error("The server now has other classes under this model’s name. Reload the page.");
  }
}

/** All that stands under a map. The side's own warnings are shown elsewhere. */
export function account(map, task, { model, warnings: known }) {
  return [
    caption(map, task, model.labels),
    h("small", {}, map.answer.legend),
    warnings(map.answer.warnings.filter((text) => !known.includes(text))),
    bandShares(map.answer),
    inputShares(map.answer, model),
  ];
}

/** A detector with no list of classes names them itself. */
const nameIn = (labels, { index, label }) =>
  index < labels.length ? nameOf(labels, index) : label;

/** All of it comes from the answer, so it says what was drawn and not what was asked. */
function caption({ answer, fields }, task, labels) {
  const name = (found) => (fields.text ? `“${fields.text}”` : nameIn(labels, found));
  const { tiles, inputs_method: _, ...others } = answer.details;
  const named = (found) => [h("b", {}, name(found)), ` (${task.explained(found, Boolean(tiles))})`];
  const details = Object.entries(others).map(
    ([name, value]) => `${name.replaceAll("_", " ")}: ${toText(value)}`,
  );
  return h(
    "p.caption",
    {},
    named(answer.target),
    answer.versus && [", not ", named(answer.versus)],
    fields.erase && ", after erasing",
    tiles && `, from ${counted(tiles.count, "tile")} of ${tiles.size.join(" × ")}`,
    h("small", {}, [`sign: ${answer.sign}`, ...details].join(" · ")),
  );
}

/** Without its suffix: .png is the legend, and .json the colours of the 256 levels. */
export const scalePath = (sign) => `static/scales/${sign === "signed" ? "signed" : "unsigned"}`;

export function colourScale({ sign }) {
  const ticks = sign === "signed" ? ["−", "0", "+"] : ["least", "most"];
  return [
    h("img", { src: `${scalePath(sign)}.png`, alt: "" }),
    h(
      "div.ticks",
      { "aria-hidden": "true" },
      ticks.map((tick) => h("span", {}, tick)),
    ),
  ];
}

function toText(value) {
  if (typeof value === "number" && !Number.isInteger(value)) return figure(value);
  return typeof value === "string" && value ? value : JSON.stringify(value);
}
