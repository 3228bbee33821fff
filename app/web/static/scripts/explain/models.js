/** Choosing the model, and a second one to stand beside it. */

import { h } from "../lib/dom.js";
import { current } from "../lib/route.js";
import { unlessAborted } from "../lib/tasks.js";
import { loadModel, sameClass } from "../server/catalog.js";
import { onSettled } from "../widgets/commit.js";
import { field, modelField, select } from "../widgets/fields.js";
import { REFERENCE } from "./address.js";
import { inputsIn, inputsOf } from "./inputs/values.js";
import { lost } from "./losses.js";
import { ask } from "./question.js";

const LONGEST_IN_A_MENU = 22;

/** A closed menu cuts a long name, and two models' names often differ only at the end. */
const inFull = (name = "") => name.length > LONGEST_IN_A_MENU && h("small.name", {}, name);

export function namedModelField(models, name, onChange) {
  const element = modelField(models, name, onChange);
  element.append(inFull(name) || "");
  return element;
}

export function modelFields({ models }, { sides: [{ model }, second], isTiled }, signal) {
  let question;

  function onModel(name) {
    const beside = name === second?.model.name ? model.name : second?.model.name;
    const plain = { model: name, beside, target: null, versus: null, detection: null, lost: null };

    const done = (next) => ask({ ...plain, ...carriedOver(question, model, next, beside) });
    unlessAborted(signal, loadModel(name, signal), done, () => ask(plain)); // The next view says why.
  }

  const others = models.filter((name) => name !== model.name);
  const chooser = select([["", "No other model"], ...others], second?.model.name ?? "", {
    "data-key": "beside",
  });
  onSettled(chooser, (name) => ask({ beside: name || null }));
  const besideField = field("Beside", chooser);
  besideField.append(inFull(second?.model.name) || "");
  return {
    element: h(
      "div.models",
      {},
      namedModelField(models, model.name, onModel),
      others.length > 0 && !isTiled && besideField,
    ),
    show: (next) => (question = next),
  };
}

/** The changes to the address that keep all that the next model can use, and name the rest. */
function carriedOver(question, from, to, beside) {
  const { params } = current();
  const hasLayer = (name) => to.layers.usable.includes(name) || !from.layers.usable.includes(name);
  const maps = JSON.stringify(question.maps, (key, value) =>
    key === "layer" && !hasLayer(value) ? undefined : value,
  );
  const isSameTask = from.task === to.task;
  const [target, versus] = [question.target, question.versus].map((index) =>
    index === null || !isSameTask ? null : sameClass(from, index, to),
  );
  const isChosen =
    from.asks.includes("target") && (params.target || params.scored || params.versus);
  const inputs = inputsOf(inputsIn(params), to);
  const losses = {
    target: (params.target || params.versus) && target === null,
    versus: question.versus !== null && (target === null || versus === null),
    detection: params.detection,
    layer: maps !== JSON.stringify(question.maps),
    beside: beside && !isSameTask,
    region: params.box && !to.asks.includes("box"),
    reference:
      REFERENCE.some((part) => params[part]) &&
      !to.asks.includes(params.text ? "text" : "reference"),
    inputs: !beside && inputs.length < Object.keys(inputsIn(params)).length,
  };
  return {
    ...((isChosen || question.versus !== null) && target !== null && { target, versus }),
    ...(losses.layer && { maps }),
    ...(losses.beside && { beside: null }),
    ...(losses.region && { box: null }),
    ...(losses.reference && Object.fromEntries(REFERENCE.map((part) => [part, null]))),
    ...(losses.inputs && { inputs: inputs.length ? Object.fromEntries(inputs) : null }),
    lost: lost(losses),
  };
}
