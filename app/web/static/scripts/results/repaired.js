/** What to do after a repair: take its model, and compare that with the original. */

import { findingsOf } from "../batches/form/findings.js";
import { aboutFinding, askAgain, nextSteps, step } from "../batches/next.js";
import { h } from "../lib/dom.js";
import { counted } from "../lib/format.js";
import { blob } from "../server/api.js";
import { evaluationPath } from "../server/catalog.js";
import { disclosure } from "../widgets/fields.js";
import { action } from "../widgets/notices.js";
import { save } from "../widgets/save.js";

export function afterRepair(evaluation, conclusion) {
  const { id, model, options } = evaluation;
  const { repaired, served_as: servedAs, command, images } = conclusion;
  const next = (kind, more) => aboutFinding(evaluation, kind, options.remove.join(), more);
  if (!repaired)
    return nextSteps(
      step("Try again on other images", next("repair", { source: null })),
      askAgain(evaluation, "discover"),
    );

  const errors = h("div");
  const download = async () => save(await blob(`${evaluationPath(id)}/files.zip`), "repaired.zip");
  // The copy was trained on these images, so a comparison asks for others.
  const compare = next("compare", { source: null, model: servedAs, against: model });
  return [
    nextSteps(
      action("Download the repaired model", download, errors),
      servedAs
        ? step("Compare it with the original", compare)
        : step("Repair again, judged on more images", next("repair")),
    ),
    errors,
    h(
      "small",
      {},
      `The Result tab compares it with the original, on ${counted(images, "held-out image")}. `,
      "Your own code can load the download’s model.safetensors.",
    ),
    !servedAs && command && waysToCompare(evaluation, command, errors),
  ];
}

/** A server never starts to serve a repair by itself, since every key could then use it. */
function waysToCompare(evaluation, command, errors) {
  const saveFindings = async () => save(new Blob([await findingsOf(evaluation)]), "findings.json");
  return disclosure(
    "To compare it on other images",
    h(
      "p",
      {},
      "Unpack the download as repaired/, save the findings beside that, and run this. FOLDER has " +
        "the images, and ORIGINAL is what this server was started with. It needs no server.",
    ),
    h("code.command", {}, command),
    h("div.row", {}, action("Save findings.json", saveFindings, errors)),
    h("p", {}, "Or restart the server with both, and this result then offers the comparison:"),
    h("code.command", {}, "gradsight serve ORIGINAL repaired/model.toml"),
  );
}
