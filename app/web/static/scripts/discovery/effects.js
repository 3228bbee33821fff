/** Effects and verdicts, as a discovery's views show them. */

import { badge } from "../batches/status.js";
import { h } from "../lib/dom.js";

export const isReliedOn = ({ verdict }) => verdict === "relied_on";

/** Only a suspect is red, since a model should rely on the object's own parts. */
export function verdictBadge(verdict, isSuspect = false) {
  const states = { relied_on: isSuspect ? "fail" : "neutral", no_effect: "pass" };
  return badge(verdict.replace("_", " "), states[verdict] ?? verdict);
}

export function effectOf({ effect, ci95 }) {
  if (effect === null) return h("span.effect.soft", {}, "not tested");
  const interval = ci95 && h("small", {}, ci95.map(signed).join(" to "));
  return h("span.effect", {}, h("b", {}, signed(effect)), " ", interval);
}

function signed(value) {
  const size = Math.abs(value).toFixed(2);
  return Number(size) === 0 ? size : `${value < 0 ? "−" : "+"}${size}`;
}
