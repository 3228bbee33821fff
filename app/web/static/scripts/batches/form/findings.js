/** The findings of an earlier batch, which a new one tests, removes or forbids. */

import { fill, h } from "../../lib/dom.js";
import { link } from "../../lib/route.js";
import { blob, json } from "../../server/api.js";
import { evaluationPath } from "../../server/catalog.js";
import { disclosure } from "../../widgets/fields.js";
import { loadEvaluation } from "../frame.js";
import { titleOf } from "../status.js";

export const FINDING_OPTIONS = ["findings", "finding", "remove", "forbid"];

/** The option that names the chosen ones, and what is done with them, by the new batch's kind. */
const USES = {
  whatif: { option: "finding", legend: "The finding to test", type: "radio" },
  repair: { option: "remove", legend: "The findings to ignore", type: "checkbox" },
  compare: { option: "forbid", legend: "The findings that have to be gone", type: "checkbox" },
};

export const takesFindings = (kind) => Object.hasOwn(USES, kind);

/** `from` is the earlier batch, and `finding` has the ids that are chosen at first. */
export function findingsChoice({ kind, from, finding = "" }) {
  const { option, legend, type } = USES[kind];
  const [element, wanted] = [h("div"), finding.split(",")];
  let [earlier, file] = [null, null];

  async function load(signal) {
    if (earlier) return;
    const evaluation = await loadEvaluation(from, signal);
    const sentences = await sentencesOf(evaluation, signal);
    const ids = new Set([...wanted.filter(Boolean), ...sentences.keys()]);
    const line = (id) => {
      const box = h("input", { type, name: "finding", value: id, checked: wanted.includes(id) });
      return h(
        "label.chip",
        {},
        box,
        h("span", {}, h("b", {}, id), " ", h("small", {}, sentences.get(id))),
      );
    };
    const others = [...ids].filter((id) => !wanted.includes(id)).map(line);
    const origin = h("a.name", { href: link(`/batches/${from}`) }, titleOf(evaluation));
    const list = h(
      "fieldset.stack",
      {},
      h("legend", {}, legend, ", from ", origin),
      wanted.filter(Boolean).map(line),
      others.length > 0 && disclosure("Its other findings", others),
      kind === "compare" &&
        evaluation.analysis === "repair" &&
        h("small", {}, "Choose images that the repair did not train on, or they will flatter it."),
    );
    earlier = evaluation;
    fill(element, list);
  }

  async function read(signal) {
    await load(signal);
    const ids = [...element.querySelectorAll(":checked")].map((box) => box.value);
    if (!ids.length && kind !== "compare") throw new Error("Choose a finding.");
    file ??= new File([await findingsOf(earlier, signal)], "findings.json");
    return { findings: file, [option]: ids.join() };
  }

  return { element, load, read };
}

/** What the batch said of each finding that is worth choosing, by its id. */
async function sentencesOf({ id, analysis }, signal) {
  if (analysis !== "discover") {
    const found = await json(`${evaluationPath(id)}/conclusion`, { signal });
    if (found.repairable) return new Map([[found.repairable, found.sentence]]);
    const required = found.findings.filter((each) => each.is_required);
    return new Map(
      required.map(({ id, old }) => [id, `It flipped ${old.flips} of ${old.tested} images.`]),
    );
  }
  const { earlier, cues, probes, background } = await json(`${evaluationPath(id)}/cues`, {
    signal,
  });
  const all = [...earlier, ...cues, background, ...probes].filter(Boolean);
  const relied = all.filter((each) => each.verdict === "relied_on" || earlier.includes(each));
  // Of two findings with one id, the server takes the first.
  const first = ({ id }) => [id, all.find((each) => each.id === id).sentence];
  return new Map(relied.map(first));
}

/** A repair and a comparison write no findings file, but keep the findings that they were given. */
export async function findingsOf({ id, files }, signal) {
  const name = files.find((each) => ["discovery.json", "whatif.json"].includes(each));
  if (name) return blob(`${evaluationPath(id)}/${name}`, { signal });
  return JSON.stringify((await json(evaluationPath(id), { signal })).options.findings);
}
