/** Effects and verdicts, as a discovery's views show them. */

import { h } from "../lib/dom.js";
import { badge } from "../batches/status.js";

export const MARGIN =
  "Effects are on a class’s margin, its log-odds, and come with 95% intervals: +1 multiplies the " +
  "odds by 2.7.";

export const isReliedOn = ({ verdict }) => verdict === "relied_on";

/** Only a suspect is red, since a model should rely on the object's own parts. */
export function verdictBadge(verdict, isSuspect = false) {
  const states = { relied_on: isSuspect ? "fail" : "neutral", no_effect: "pass" };
  return badge(verdict.replace("_", " "), states[verdict] ?? verdict);
}

export const percent = (share) => `${Math.round(100 * share)}%`;

/** The fall in accuracy from the control, or with no labels the share of images that flip. */
export const costOf = ({ accuracy, flips, tested }) =>
  accuracy ? accuracy.control - accuracy.after : flips / Math.max(tested, 1);

export const nextStep = ({ id }) =>
  h(
    "p.next",
    {},
    "Try it on any folder: ",
    h("code", {}, `gradsight whatif FOLDER --model MODEL --findings discovery.json --finding ${id}`),
    " To repair the model: ",
    h("code", {}, `gradsight repair FOLDER --model MODEL --findings discovery.json --remove ${id}`),
  );

export function effectOf({ effect, ci95 }) {
  if (effect === null) return h("span.effect.soft", {}, "not tested");
  const interval = ci95 && h("small", {}, ci95.map(signed).join(" to "));
  return h("span.effect", {}, h("b", {}, signed(effect)), " ", interval);
}

function signed(value) {
  const size = Math.abs(value).toFixed(2);
  return Number(size) === 0 ? size : `${value < 0 ? "−" : "+"}${size}`;
}
