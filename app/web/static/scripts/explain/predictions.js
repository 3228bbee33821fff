/** The likeliest classes, each of which can be explained or contrasted. */

import { h } from "../lib/dom.js";
import { percent } from "../lib/format.js";
import { nameOf } from "../server/catalog.js";
import { bar } from "../widgets/bar.js";
import { ask, askWhy } from "./question.js";

export function predictionList({ predictions, model }) {
  let question;

  const items = predictions.map(({ index, probability }) => {
    const name = nameOf(model.labels, index);
    const why = h("button.why", { type: "button", onclick: () => askWhy(index, question) }, [
      h("span.name", {}, name),
      " ",
      h("span.soft", {}, percent(probability)),
      bar(probability),
    ]);
    const onclick = () => ask({ versus: index === question.versus ? null : index });
    const not = h(
      "button.not",
      { type: "button", "aria-label": `And not ${name}`, title: `And not ${name}`, onclick },
      "not",
    );
    return { index, why, not };
  });

  const list = h(
    "ol.predictions",
    {},
    items.map(({ why, not }) => h("li", {}, why, not)),
  );
  return {
    element: h("div", {}, h("h2.eyebrow", {}, "Predictions"), list),
    show(next) {
      question = next;
      for (const { index, why, not } of items) {
        why.ariaPressed = not.disabled = index === question.target;
        not.ariaPressed = index === question.versus;
      }
    },
  };
}
