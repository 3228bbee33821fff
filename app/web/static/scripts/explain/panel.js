/** One method: its controls, and its map of the current question. */

import { fill, h } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { successive, unlessAborted } from "../lib/tasks.js";
import { suggestionsFor } from "../server/catalog.js";
import { disclosure, field, select } from "../widgets/fields.js";
import { failure, loading, warnings } from "../widgets/notices.js";
import { paramsForm } from "../widgets/params.js";
import { downloads, fileName } from "./downloads.js";
import { caption, legend, loadMap, stage } from "./map.js";
import { mapOf, saliencyFields } from "./question.js";
import { robustnessBox } from "./robustness.js";

const SLOW_PASSES = 500;

export function panel({ catalog, subject, signal, onChange, onRemove, onCalls }) {
  const nextSignal = successive(signal);
  const onchange = () => onChange(mapOf({ method: chooser.value }));
  const chooser = select([...catalog.methods.keys()], "", { "aria-label": "Method", onchange });
  const remove = h("button.quiet", { type: "button", onclick: onRemove }, "✕");
  const [summary, picture, result, saving] = [h("p.summary"), h("div"), h("div.stack"), h("div")];
  const robustness = robustnessBox(subject, signal, onCalls);
  const controls = h("div.stack");
  const element = h(
    "article.card.panel",
    {},
    h("header", {}, chooser, remove),
    summary,
    picture,
    result,
    h("footer", {}, robustness.element, disclosure("Parameters", controls), saving),
  );
  let map, fields, showControls;

  function show(question, next) {
    const previous = { method: map?.method, fields };
    [map, fields] = [next, saliencyFields(subject, question, next)];
    if (map.method !== previous.method) setMethod(catalog.methods.get(map.method));
    showControls();
    robustness.show(question, map);
    if (JSON.stringify(fields) !== JSON.stringify(previous.fields)) draw();
  }

  /** `method` is undefined if the address names one that this server lacks. */
  function setMethod(method) {
    chooser.value = element.ariaLabel = map.method;
    remove.ariaLabel = remove.title = `Remove ${map.method}`;
    fill(summary, method?.summary);
    const params = paramsForm(method?.params ?? { properties: {} }, {
      suggestions: suggestionsFor(catalog, subject.model),
      onChange: (values) => onChange({ ...map, params: values }),
    });
    const sign = select([["", "automatic"], ...(method?.signs ?? [])], "", {
      onchange: () => onChange({ ...map, sign: sign.value || null }),
    });
    params.element.append(field("sign", sign, "How the channels become one map."));
    fill(controls, params.element, method?.paper && h("small", {}, method.paper));
    showControls = () => {
      params.show(map.params);
      sign.value = map.sign ?? "";
    };
  }

  /** The old map goes at once, and its request is aborted: it answers another question. */
  function draw() {
    const [current, method] = [nextSignal(), catalog.methods.get(map.method)];
    const cost =
      method?.passes > SLOW_PASSES
        ? ` It takes ${count(method.passes)} passes at its defaults.`
        : "";
    fill(picture, stage(subject.preview, loading(`Drawing the map…${cost}`)));
    fill(result);
    fill(saving);

    function done({ answer, overlay }) {
      fill(picture, stage(subject.preview, overlay));
      const own = answer.warnings.filter((text) => !subject.warnings.includes(text));
      fill(result, legend(answer), warnings(own), caption(answer, subject.model.labels));
      fill(saving, downloads(subject.image, fields, overlay, method));
    }

    function failed(error) {
      fill(picture, stage(subject.preview, h("p", {}, "No map")));
      fill(result, failure(error, draw));
    }

    unlessAborted(current, loadMap(subject, fields, current), done, failed);
  }

  function calls() {
    const output = fileName(subject.image, fields, "png");
    const saliency = {
      path: "v1/saliency",
      imageField: "image",
      fields: { ...fields, format: "png" },
      output,
    };
    return [saliency, ...robustness.calls()];
  }

  function close() {
    nextSignal();
    robustness.close();
    element.remove();
  }

  return { element, show, calls, close, focus: () => chooser.focus() };
}
