/** A new batch. The address holds its kind, its model and the batch whose images it reuses. */

import { fill, h } from "../../lib/dom.js";
import { go, link, record } from "../../lib/route.js";
import { successive, unlessAborted } from "../../lib/tasks.js";
import { loadModel } from "../../server/catalog.js";
import { acceptDrops } from "../../widgets/drop.js";
import { field, modelField } from "../../widgets/fields.js";
import { failure, lacking } from "../../widgets/notices.js";
import { loadEvaluation } from "../frame.js";
import { LONGEST_NAME } from "../renaming.js";
import { extrasForm } from "./extras.js";
import { batchFiles } from "./files.js";
import { planForm } from "./plan.js";
import { submission } from "./submission.js";

/**
 * An address cannot hold files, so the form itself is kept for when the user comes back. Once it has
 * been sent, only Back finds it again: its label file must not pass unseen to the next batch.
 */
let kept = null;

export function batchForm({ catalog, params, signal }) {
  if (!kept || (kept.sent && kept.sent !== params.sent)) kept = newForm(catalog);
  acceptDrops(kept.onDrop, signal);
  signal.addEventListener("abort", kept.stopUpload);
  return { element: kept.element, update: (params) => kept.update(params, signal) };
}

function newForm(catalog) {
  const sending = submission(read, onSent);
  const files = batchFiles(catalog.fileKinds, () => (nextSource(), record({ source: null })));
  const name = h("input", {
    maxlength: LONGEST_NAME,
    placeholder: "Optional",
    autocomplete: "off",
  });
  const models = modelField(catalog.models, catalog.models[0], (model) => {
    record({ model });
    loaded = showModel();
  });
  const model = models.querySelector("select");
  const plan = planForm(catalog, (kind) => (record({ kind }), extras.showKind(kind)));
  const extras = extrasForm(catalog);
  const [remarks, modelTrouble] = [h("div"), h("div")];
  const [nextModel, nextSource] = [successive(), successive()];
  let [card, loaded] = [null, null];

  async function read() {
    await loaded;
    if (!files.read()) throw new Error("Choose the images first.");
    if (!card) throw new Error("This model cannot be used just now.");
    const own = { name: name.value, model: model.value };
    return { ...own, ...plan.read(), ...extras.read(), ...files.read() };
  }

  function onSent({ id }) {
    kept.sent = id;
    record({ sent: id });
    go(link(`/batches/${id}`));
  }

  /** Classes that were picked stay picked for as long as the model has the same ones. */
  function showModel() {
    function done(next) {
      const describe = (each) => JSON.stringify([each?.labels, each?.task]);
      if (describe(next) !== describe(card)) extras.showModel(next);
      card = next;
      fill(modelTrouble);
    }

    function failed(error) {
      extras.showModel((card = null));
      fill(
        modelTrouble,
        failure(error, () => (loaded = showModel())),
      );
    }

    const current = nextModel();
    return unlessAborted(current, loadModel(model.value, current), done, failed);
  }

  async function showSource({ source, model: asked }, signal) {
    const current = AbortSignal.any([nextSource(), signal]);
    if (source === files.read()?.source) return;
    files.clear();

    function done(evaluation) {
      files.reuse(evaluation);
      if (!asked && catalog.models.includes(evaluation.model)) model.value = evaluation.model;
    }

    return source && unlessAborted(current, loadEvaluation(source, current), done, files.clear);
  }

  function update(params, signal) {
    const isKnown = {
      kind: catalog.analyses.has(params.kind),
      model: catalog.models.includes(params.model),
    };
    if (isKnown.kind) plan.show(params.kind);
    if (isKnown.model) model.value = params.model;
    const lacked = Object.keys(isKnown).filter((key) => params[key] && !isKnown[key]);
    fill(
      remarks,
      lacking(
        "this server",
        lacked.map((key) => `${key} “${params[key]}”`),
      ),
    );
    extras.showKind(plan.kind());
    if (params.open === "labels") extras.element.open = true;
    return (loaded = showSource(params, signal).then(showModel));
  }

  const element = h(
    "form.card.stack.roomy",
    { onsubmit: sending.onsubmit },
    h("h1", {}, "A new batch"),
    remarks,
    files.element,
    h("div.params.wide", {}, field("Name", name), models),
    modelTrouble,
    plan.element,
    extras.reference,
    extras.element,
    plan.more,
    sending.element,
  );
  return { element, update, onDrop: files.onDrop, stopUpload: sending.stop };
}
