/** The next step from an erased part: whether the same holds for a whole batch. */

import { regionSteps } from "../batches/region.js";
import { fill, h } from "../lib/dom.js";
import { unlessAborted } from "../lib/tasks.js";
import { loadAnalysesFor } from "../server/catalog.js";

export function nextStep({ sides: [side], evaluation, frame }, signal) {
  const element = h("div.stack.next", { role: "group", "aria-label": "Next", hidden: true });
  const { model, original } = side;
  let analyses = null;

  function show({ shape, fill: filler }) {
    element.hidden = true;
    if (!shape.length) return fill(element);
    const steps = regionSteps({
      model: model.name,
      evaluation,
      boxes: shape,
      size: frame.slice(2),
      fill: filler,
      picture: model.takes === "pictures" && h("img", { src: original }),
    });
    const advice = "One image proves little. Test the box around this part on a whole batch.";
    fill(element, h("h2.eyebrow", {}, "Next"), h("small", {}, advice), steps);

    analyses ??= loadAnalysesFor(model.name, signal);
    const done = (found) => (element.hidden = Boolean(found.get("whatif").refusal));
    // The table fails for the same reason, and says why.
    unlessAborted(signal, analyses, done, () => (analyses = null));
  }

  return { element, show };
}
