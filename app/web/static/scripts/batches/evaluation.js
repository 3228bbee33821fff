/** One evaluation: its result, and its images with their means and mistakes. */

import { findingsBody } from "../discovery/findings.js";
import { fill, h } from "../lib/dom.js";
import { conclusionBody } from "../results/conclusion.js";
import { framed, tabs } from "./frame.js";
import { confusionPanel } from "./gallery/confusion.js";
import { gallery } from "./gallery/gallery.js";
import { askAgain, nextSteps } from "./next.js";
import { hasResult, isOfClassifier } from "./status.js";
import { summaryTable } from "./summary.js";

const MOST_BESIDE = 2; // More benchmarks than this need the page's whole width for their means.

export const evaluationView = (context) =>
  framed(context, (own) => {
    if (own.evaluation.analysis === "discover") return findingsBody(own);
    return hasResult(own.evaluation) ? conclusionBody(own) : imagesBody(own);
  });

export const imagesView = (context) => framed(context, imagesBody);

function imagesBody(context) {
  const { catalog, evaluation, lead } = context;
  const confusion = confusionPanel(context.signal);
  const images = gallery({ ...context, onDraw: confusion.show });
  const means = h("div");
  const isWide = evaluation.audit || evaluation.benchmarks.length > MOST_BESIDE;
  let summarised = null;

  function showMeans(next) {
    if (summarised !== JSON.stringify(next.summary)) fill(means, summaryTable(next, catalog));
    summarised = JSON.stringify(next.summary);
  }

  if (!hasResult(evaluation)) {
    const kinds = [isOfClassifier(evaluation) && "discover", "audit", "whatif"].filter(Boolean);
    fill(lead, nextSteps(kinds.map((kind) => askAgain(evaluation, kind))));
  }
  showMeans(evaluation);
  const aside = h("div.stack", {}, confusion.element, !isWide && means);
  const columns = h("div.browser", {}, aside, images.element);
  return {
    element: h("div.stack", {}, tabs(evaluation, "Images"), isWide && means, columns),
    show(next) {
      showMeans(next);
      images.show(next);
    },
    update: images.update,
  };
}
