/** What to do after a batch that has a result. */

import {
  askAgain,
  findingSteps,
  nextSteps,
  onSameImages,
  repairStep,
  step,
} from "../batches/next.js";
import { AT_GALLERY } from "../batches/gallery/selection.js";
import { hasResult } from "../batches/status.js";
import { counted } from "../lib/format.js";
import { link } from "../lib/route.js";
import { json } from "../server/api.js";
import { evaluationPath } from "../server/catalog.js";
import { afterRepair } from "./repaired.js";

function changedImages({ id }, { changed }, title) {
  const href = link(`/batches/${id}/images`, { only: "changed", ...AT_GALLERY });
  return changed > 0 && step(`See the ${counted(changed, title)}`, href);
}

function afterAudit(evaluation, { checks }) {
  const best = checks.find(({ tone }) => tone === "pass")?.method;
  // A verdict holds for the settings and the sign that were audited.
  const audited = { settings: JSON.stringify(evaluation.params[best]), sign: evaluation.sign };
  const maps = onSameImages(evaluation, "maps", { method: best, ...audited });
  return nextSteps(
    best && step(`See where it looks, by ${best}`, maps),
    askAgain(evaluation, "discover"),
    askAgain(evaluation, "whatif"),
  );
}

function afterDiscovery(evaluation, { to_fix: toFix, accuracy, recheck }) {
  const mistakes = link(`/batches/${evaluation.id}/images`, { only: "mistakes", ...AT_GALLERY });
  // A model that was rechecked is the new one of a pair, and any other the old one.
  const roles = recheck ? {} : { model: null, against: evaluation.model };
  return nextSteps(
    toFix && findingSteps(evaluation, toFix, toFix),
    accuracy?.accuracy < 1 && step("See the mistakes, with their cues", mistakes),
    !toFix && askAgain(evaluation, "whatif"),
    (recheck || !toFix) && step("Compare two models", onSameImages(evaluation, "compare", roles)),
  );
}

function afterWhatIf(evaluation, conclusion) {
  const { repairable } = conclusion;
  return nextSteps(
    repairable && repairStep(evaluation, repairable),
    changedImages(evaluation, conclusion, "flipped image"),
    step("Test another suspicion", onSameImages(evaluation, "whatif")),
    !repairable && askAgain(evaluation, "discover"),
  );
}

function afterComparison(evaluation, conclusion) {
  return nextSteps(
    changedImages(evaluation, conclusion, "changed image"),
    askAgain(evaluation, "discover"),
    askAgain(evaluation, "maps"),
  );
}

/** The steps for a batch's images, which are those of its result once it has one. */
export async function stepsFromImages(evaluation, signal) {
  const { id, analysis } = evaluation;
  if (!hasResult(evaluation))
    return nextSteps(["discover", "audit", "whatif"].map((kind) => askAgain(evaluation, kind)));
  const route = analysis === "discover" ? "cues" : "conclusion";
  const result = await json(`${evaluationPath(id)}/${route}`, { signal });
  return STEPS[analysis](evaluation, { ...result, changed: 0, accuracy: null }); // No link to here.
}

/** By the analysis. Each takes the evaluation, and its conclusion or a discovery's findings. */
export const STEPS = {
  audit: afterAudit,
  discover: afterDiscovery,
  whatif: afterWhatIf,
  compare: afterComparison,
  repair: afterRepair,
};
