/** One evaluation: its result, and its images with their means and mistakes. */

import { findingsBody } from "../discovery/findings.js";
import { fill, h } from "../lib/dom.js";
import { unlessAborted } from "../lib/tasks.js";
import { conclusionBody } from "../results/conclusion.js";
import { stepsFromImages } from "../results/steps.js";
import { framed, tabs } from "./frame.js";
import { confusionPanel } from "./gallery/confusion.js";
import { gallery } from "./gallery/gallery.js";
import { hasResult } from "./status.js";
import { summaryTable } from "./summary.js";

const MOST_BESIDE = 2; // More benchmarks than this need the page's whole width for their means.

/** Whose answers and maps the images show, where a batch has two models. */
const WHOSE = {
  repair: "These are the original model’s answers and maps. The Result has the repaired one’s.",
  compare: "These are the new model’s answers and maps. An image opens with both models’.",
};

export const evaluationView = (context) =>
  framed(context, (own) => {
    if (own.evaluation.analysis === "discover") return findingsBody(own);
    return hasResult(own.evaluation) ? conclusionBody(own) : imagesBody(own);
  });

export const imagesView = (context) => framed(context, imagesBody);

function imagesBody(context) {
  const { catalog, evaluation, signal, showLead } = context;
  const confusion = confusionPanel(signal);
  const images = gallery({ ...context, onDraw: confusion.show });
  const means = h("div");
  const isWide = evaluation.audit || evaluation.benchmarks.length > MOST_BESIDE;
  let [summarised, stepped] = [null, null];

  function showMeans(next) {
    if (summarised !== JSON.stringify(next.summary)) fill(means, summaryTable(next, catalog));
    summarised = JSON.stringify(next.summary);
  }

  /** If they cannot be loaded, the gallery or the Result tab says why. */
  function showSteps(next) {
    if (next.status !== "succeeded" && hasResult(next)) return;
    stepped ??= unlessAborted(signal, stepsFromImages(next, signal), showLead, () => {});
  }

  showSteps(evaluation);
  showMeans(evaluation);
  const aside = h("div.stack", {}, confusion.element, !isWide && means);
  const columns = h("div.browser", {}, aside, images.element);
  const whose = WHOSE[evaluation.analysis] && h("p.notice.info", {}, WHOSE[evaluation.analysis]);
  return {
    element: h("div.stack", {}, tabs(evaluation, "Images"), whose, isWide && means, columns),
    show(next) {
      showMeans(next);
      showSteps(next);
      images.show(next);
    },
    update: (params) => Promise.all([images.update(params), stepped]),
  };
}
