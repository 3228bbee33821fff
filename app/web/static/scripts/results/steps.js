/** What to do after an audit, a what-if, a repair or a comparison. */

import { aboutFinding, askAgain, nextSteps, onSameImages, step } from "../batches/next.js";
import { isOfClassifier } from "../batches/status.js";
import { h } from "../lib/dom.js";
import { counted } from "../lib/format.js";
import { link } from "../lib/route.js";
import { blob } from "../server/api.js";
import { evaluationPath } from "../server/catalog.js";
import { action } from "../widgets/notices.js";
import { save } from "../widgets/save.js";

const discover = (evaluation) => isOfClassifier(evaluation) && askAgain(evaluation, "discover");

function changedImages({ id }, { changed }, title) {
  const href = link(`/batches/${id}/images`, { only: "changed" });
  return changed > 0 && step(`See the ${counted(changed, title)}`, href);
}

function afterAudit(evaluation, { checks }) {
  const best = checks.find(({ tone }) => tone === "pass")?.method;
  const maps = onSameImages(evaluation, "maps", { methods: best });
  return nextSteps(
    best && step(`See where it looks, by ${best}`, maps),
    discover(evaluation),
    askAgain(evaluation, "whatif"),
  );
}

function afterWhatIf(evaluation, conclusion) {
  const { repairable } = conclusion;
  return nextSteps(
    repairable && step("Repair the model", aboutFinding(evaluation, "repair", repairable)),
    changedImages(evaluation, conclusion, "flipped image"),
    step("Test another suspicion", onSameImages(evaluation, "whatif")),
    !repairable && discover(evaluation),
  );
}

function afterComparison(evaluation, conclusion) {
  return nextSteps(
    changedImages(evaluation, conclusion, "changed image"),
    discover(evaluation),
    askAgain(evaluation, "maps"),
  );
}

function afterRepair(evaluation, { tone }) {
  const { id, model, files, options } = evaluation;
  // Neither of the next batches should be on these images, so the form asks for others.
  const onOtherImages = (kind, more) =>
    aboutFinding(evaluation, kind, options.remove.join(), { source: null, ...more });
  if (tone !== "pass")
    return nextSteps(step("Try again on other images", onOtherImages("repair")), discover(evaluation));

  const errors = h("div");
  const download = async () => save(await blob(`${evaluationPath(id)}/files.zip`), "repaired.zip");
  const compare = onOtherImages("compare", { model: null, against: model });
  const serving = [
    " To compare the two on other images, unpack it and serve both: ",
    h("code", {}, "gradsight serve ORIGINAL repaired/model.toml"),
  ];
  const hasManifest = files.includes("model.toml");
  return [
    nextSteps(
      action("Download the repaired model", download, errors),
      step("Compare it with the original", compare),
    ),
    errors,
    h("small", {}, "Your own code can load its model.safetensors.", hasManifest && serving),
  ];
}

/** By the analysis. Each takes the evaluation and its conclusion. */
export const STEPS = {
  audit: afterAudit,
  whatif: afterWhatIf,
  compare: afterComparison,
  repair: afterRepair,
};
