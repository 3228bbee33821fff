/** What one model says of the image. Each prediction can be explained, and a class contrasted. */

import { fill, h } from "../lib/dom.js";
import { bar } from "../widgets/bar.js";
import { swatch } from "./mask.js";
import { ask, askWhy } from "./question.js";

const MOST_LISTED = 100; // A regression may have any number of outputs, and the search finds all.

/** `show` takes the predictions too, since a segmenter's follow the region. */
export function predictionList(subject) {
  const [{ task }, { model }] = [subject, subject.sides[0]];
  const [heading, list] = [h("h2.eyebrow"), h("ol.predictions")];
  const none = h("p.soft", {}, task.none);
  let [question, listed, items] = [null, null, []];

  function item(found) {
    const { index, name, share } = found;
    const why = h(
      "button.why",
      { type: "button", "data-key": `why ${name}`, onclick: () => askAbout(found, task, question) },
      [
        h("span.name", {}, swatch(subject, model, index), name),
        " ",
        h("span.soft", {}, task.figure(found)),
        share != null && bar(share),
      ],
    );
    const onclick = () => ask({ versus: index === question.versus ? null : index });
    const not = h(
      "button.not",
      { type: "button", "aria-label": `And not ${name}`, title: `And not ${name}`, onclick },
      "not",
    );
    return { found, why, not };
  }

  function show(next, predictions) {
    question = next;
    if (JSON.stringify(predictions) !== listed) {
      listed = JSON.stringify(predictions);
      items = predictions.slice(0, MOST_LISTED).map(item);
      fill(
        list,
        items.map(({ why, not }) => h("li", {}, why, task.asks("versus") && not)),
      );
    }
    none.hidden = items.length > 0;
    fill(
      heading,
      task.heading,
      question.box && ", in the region",
      question.shape.length > 0 && ", before erasing",
      subject.sides.length > 1 && " (first model)",
    );
    for (const { found, why, not } of items) {
      why.ariaPressed = not.disabled = isAsked(found, task, question);
      not.ariaPressed = found.index === question.versus;
    }
  }

  return { element: h("div.predicted", {}, heading, list, none), show };
}

/** `found` is in the first model's terms. */
export function askAbout({ index, place }, task, question) {
  if (task.asks("detection")) ask({ detection: place });
  else if (task.asks("target")) askWhy(index, question);
}

export function isAsked({ index, place }, task, { target, detection }) {
  return task.asks("detection") ? place === detection : !task.asks("target") || index === target;
}
