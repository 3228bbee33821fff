/** Submitting a batch. */

import { fill, h, uniqueId } from "../lib/dom.js";
import { bytes } from "../lib/format.js";
import { go, link } from "../lib/route.js";
import { successive, unlessAborted } from "../lib/tasks.js";
import { json } from "../server/api.js";
import { reportingTo } from "../server/upload.js";
import { modelField } from "../widgets/fields.js";
import { failure } from "../widgets/notices.js";
import { extrasForm } from "./extras.js";
import { batchFiles } from "./files.js";
import { planForm } from "./plan.js";

export function batchForm(catalog, signal) {
  let model = catalog.models[0];
  // Sending the same form again after a lost answer then finds the first evaluation.
  let idempotencyKey = uniqueId();
  const onChange = () => (idempotencyKey = uniqueId());

  const files = batchFiles(onChange, signal);
  const plan = planForm(catalog);
  const extras = extrasForm(catalog, () => model, onChange, signal);
  const start = h("button.primary", {}, "Start");
  const state = h("div.stack");
  const nextSignal = successive(signal);

  function onModel(name) {
    model = name;
    extras.resetClass();
  }

  async function send(current, onProgress) {
    if (!files.read()) throw new Error("Choose the images first.");
    const fields = { model, ...plan.read(), ...extras.read(), ...files.read() };
    const headers = { "Idempotency-Key": idempotencyKey };
    return json("v1/evaluations", {
      fields,
      headers,
      transport: reportingTo(onProgress),
      signal: current,
    });
  }

  function onsubmit(event) {
    event.preventDefault();
    if (start.hidden) return;
    const current = nextSignal();
    const [meter, sent] = [
      h("progress", { "aria-label": "Upload" }),
      h("span.soft", {}, "Uploading…"),
    ];
    const stop = h("button", { type: "button", onclick: () => end(null) }, "Stop the upload");
    start.hidden = true;
    fill(
      state,
      meter,
      h("div.row", {}, stop, sent),
      h("small", {}, "Leaving this page stops it too."),
    );
    stop.focus();

    function onProgress(loaded, total) {
      meter.value = loaded / total;
      fill(
        sent,
        loaded < total
          ? `Uploaded ${bytes(loaded)} of ${bytes(total)}`
          : "The server is checking the batch…",
      );
    }

    unlessAborted(current, send(current, onProgress), ({ id }) => go(link(`/batches/${id}`)), end);
  }

  function end(error) {
    nextSignal();
    start.hidden = false;
    fill(state, error && failure(error));
    start.focus();
  }

  return h(
    "form.card.stack.roomy",
    { onsubmit, onchange: onChange },
    h("h1", {}, "Score a batch of images"),
    files.element,
    modelField(catalog.models, model, onModel),
    plan.element,
    extras.element,
    state,
    start,
  );
}
