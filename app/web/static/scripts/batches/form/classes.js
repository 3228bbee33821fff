/** Picking classes for a new batch. Nothing that was typed or picked is dropped unsaid. */

import { fill, h } from "../../lib/dom.js";
import { classField, findClass, nameOf, sameClass } from "../../server/catalog.js";
import { classPicker } from "../../widgets/class-picker.js";

/** Holds one class, or with `many` a list. `read` gives them as the API names them, or throws. */
export function classChoice({ placeholder, many = false }) {
  const [box, chips] = [h("div"), h("div.row")];
  let [card, picker, picked] = [null, null, []];

  function onPick(index) {
    const others = many ? picked.filter((each) => indexOf(each) !== index) : [];
    if (index !== null) picked = [...others, { card, index }];
    picker.show(null);
    drawChips();
  }

  /** An index would mean another class to another model, so a class is found again by its label. */
  const indexOf = (each) => sameClass(each.card, each.index, card);
  const named = (each) => nameOf(each.card.labels, each.index);

  function chip(each) {
    function onclick() {
      picked = picked.filter((other) => other !== each);
      drawChips();
      box.querySelector("input").focus();
    }

    const attributes = { type: "button", "aria-label": `Remove ${named(each)}`, onclick };
    return h("button", attributes, h("span.name", {}, named(each)), " ×");
  }

  const drawChips = () => fill(chips, picked.map(chip));

  function showModel(next, label) {
    const typed = picker?.typed() ?? "";
    card = next;
    picker = classPicker({ ...card, label, placeholder, onPick, keepsText: true });
    picker.element.querySelector("input").value = typed;
    fill(box, picker.element);
  }

  async function read(signal) {
    const typed = picker.typed();
    const found = picked.map((each) => [named(each), indexOf(each)]);
    if (typed) {
      const { index, refusal } = await findClass(card, typed, signal);
      if (refusal) throw new Error(refusal);
      found.push([typed, index]);
    }
    const wanted = many ? found : found.slice(-1);
    const [unknown] = wanted.find(([, index]) => index === null) ?? [];
    if (unknown)
      throw new Error(`“${unknown}” is not one class of ${card.name}; pick from the list.`);
    return wanted.map(([, index]) => classField(index));
  }

  return { element: h("div.stack", {}, box, chips), showModel, read };
}
