/** A new batch: a question, the images and a model. Every other option has a default. */

import { fill, h, uniqueId } from "../../lib/dom.js";
import { go, link, record } from "../../lib/route.js";
import { successive, unlessAborted } from "../../lib/tasks.js";
import { loadRefusals } from "../../server/catalog.js";
import { acceptDrops } from "../../widgets/drop.js";
import { disclosure } from "../../widgets/fields.js";
import { failure, lacking } from "../../widgets/notices.js";
import { loadEvaluation } from "../frame.js";
import { questionOf, QUESTIONS } from "../questions.js";
import { onReturn } from "../status.js";
import { questionList } from "./asking.js";
import { extrasForm } from "./extras.js";
import { batchFiles } from "./files.js";
import { findingsChoice, takesFindings } from "./findings.js";
import { modelChoice } from "./models.js";
import { LISTS, planOf } from "./plan.js";
import { submission } from "./submission.js";

/** The parts of the address with which another view fills in a form, beside `kind` and `model`. */
export const PRESET = [
  ...["source", "from", "finding", "against"],
  ...["method", "settings", "sign"],
  ...["change", "region", "fill", "cutout"],
];

const hasPreset = (params) => PRESET.some((name) => params[name]);

/**
 * An address cannot hold files, so the form itself is kept for when the user comes back. One that
 * was sent, or is about another batch, is found again only by Back, through the address's `draft`.
 * So a file that was chosen for one batch never passes unseen to another.
 */
let kept = null;

export function batchForm({ catalog, params, signal }) {
  const isPlain = kept && !kept.isSent() && !hasPreset(kept.preset) && !hasPreset(params);
  if (!(isPlain || (kept && kept.id === params.draft))) kept = newForm(catalog, params);
  const form = kept;
  acceptDrops(form.onDrop, signal);
  onReturn(form.refresh, signal);
  signal.addEventListener("abort", form.stopUpload);
  return { element: form.element, update: (next) => form.update(next, signal) };
}

function newForm(catalog, params) {
  const id = uniqueId();
  const preset = { ...params, from: takesFindings(params.kind) ? params.from : null };
  const sending = submission(read, onSent);
  const files = batchFiles(catalog, () => record({ source: null }));
  const extras = extrasForm(catalog, preset);
  const models = modelChoice(catalog.models, preset, showModel);
  const findings = preset.from ? findingsChoice(preset) : null;
  const questions = questionList(catalog.analyses, (next) => (record({ kind: next }), show(next)));
  const [heading, about, remarks, trouble] = [h("h1"), h("p.soft.about"), h("div"), h("div")];
  const [essentials, options, attached] = [h("div.stack"), h("div.stack"), h("span.soft")];
  const more = disclosure(["More options", attached], extras.element, options);
  const [plans, refusals, nextSignal] = [new Map(), new Map(), successive()];
  let [kind, isSent, ready, card, suited] = [null, false, null, null, catalog.analyses];

  function show(next) {
    if (next === kind) return;
    kind = next;
    const analysis = catalog.analyses.get(kind);
    if (!plans.has(kind)) plans.set(kind, planOf(analysis, catalog, preset));
    const question = questionOf(kind, analysis.summary);
    const isListed = QUESTIONS.has(kind) && !findings;
    fill(heading, isListed ? "What do you want to know?" : question.title);
    fill(about, question.about);
    about.classList.toggle("repeated", isListed);
    fill(essentials, plans.get(kind).essentials);
    fill(options, plans.get(kind).more);
    suitPlan();
    questions.show(kind);
    extras.showKind(kind);
    models.showKind(kind);
    nameAttached();
  }

  /** `analyses` are as the server describes them for this model. */
  function showModel(next, analyses) {
    [card, suited] = [next, analyses];
    extras.showModel(card);
    refusals.clear();
    suitPlan();
    const signal = nextSignal();
    for (const list of LISTS) {
      const done = (reasons) => (refusals.set(list, reasons), suitPlan());
      unlessAborted(signal, loadRefusals(list, card.name, signal), done);
    }
  }

  /** Shows, among the question's options, what the server has said of the model. */
  function suitPlan() {
    plans.get(kind).showTerms(suited.get(kind)?.terms);
    plans.get(kind).showRefusals(refusals);
    if (card) plans.get(kind).showCard(card);
  }

  /** Files among the options are named while those are folded away. */
  function nameAttached() {
    const inputs = [...more.querySelectorAll(".file-field:not([hidden]) input")];
    const names = inputs.flatMap((input) => [...input.files]).map((file) => file.name);
    fill(attached, names.length > 0 && `, with ${names.join(", ")}`);
  }

  async function read(signal) {
    await ready;
    const model = await models.read();
    if (!files.read()) throw new Error("Choose the images first.");
    const asked = { analysis: kind, ...model, ...plans.get(kind).read() };
    const more = { ...(await extras.read(signal)), ...(await findings?.read(signal)) };
    return { ...asked, ...more, ...files.read() };
  }

  function onSent(evaluation) {
    isSent = true;
    record({ draft: id });
    go(link(`/batches/${evaluation.id}`));
  }

  /** Loads the batches that the address names. Images that were chosen meanwhile stay. */
  async function loadEarlier({ source, model }, signal) {
    if (source && files.isEmpty()) {
      const evaluation = await loadEvaluation(source, signal);
      if (files.isEmpty()) files.reuse(evaluation);
      if (!model && !preset.against && catalog.models.includes(evaluation.model))
        models.choose(evaluation.model);
    }
    await findings?.load(signal);
  }

  function update(next, signal) {
    const isKnown = catalog.analyses.has(next.kind);
    show(isKnown ? next.kind : (kind ?? "maps"));
    fill(remarks, next.kind && !isKnown ? lacking("this server", [`kind “${next.kind}”`]) : null);
    if (next.model) models.choose(next.model);
    if (next.open === "labels") more.open = true;
    if (hasPreset(preset)) record({ draft: id });
    const failed = (error) => fill(trouble, failure(error));
    ready = unlessAborted(signal, loadEarlier(next, signal), () => fill(trouble), failed);
    return (ready = ready.then(models.refresh));
  }

  more.addEventListener("change", nameAttached);
  const element = h(
    "form.card.stack.roomy",
    { onsubmit: sending.onsubmit },
    heading,
    remarks,
    !findings && questions.element,
    about,
    trouble,
    findings?.element,
    files.element,
    models.element,
    essentials,
    extras.essentials,
    sending.element,
    h("div.folded", {}, more, !findings && questions.others),
  );
  return {
    id,
    preset,
    element,
    update,
    isSent: () => isSent,
    refresh: models.refresh,
    onDrop: files.onDrop,
    stopUpload: sending.stop,
  };
}
