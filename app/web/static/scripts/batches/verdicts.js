/** A finished audit in short, and the way to its report. */

import { fill, h } from "../lib/dom.js";
import { count, counted } from "../lib/format.js";
import { unlessAborted } from "../lib/tasks.js";
import { json } from "../server/api.js";
import { evaluationPath } from "../server/catalog.js";
import { failure, loading } from "../widgets/notices.js";
import { reportLink } from "./report.js";
import { badge } from "./status.js";

/** The settings that a verdict holds for. */
const settingsOf = (params) =>
  Object.entries(params)
    .filter(([, value]) => value !== null)
    .map(([key, value]) => `${key}=${JSON.stringify(value)}`)
    .join(", ");

/** Fills `parent`, and resolves when that is done. */
export function verdicts(parent, id, signal) {
  const element = h("section.card.stack", { "aria-label": "Verdicts", "data-place": "verdicts" });

  async function content() {
    const record = await json(`${evaluationPath(id)}/audit.json`, { signal });
    const methods = Object.entries(record.verdicts).filter(([, finding]) => !finding.control);
    const used = record.images.filter((image) => image.excluded === null).length;
    const share = `${count(used)} of ${counted(record.images.length, "image")}`;
    return [
      h("h2", {}, record.summary),
      record.plan.quick && h("p.soft", {}, `This quick audit used ${share}.`),
      h(
        "ul.row.verdicts",
        {},
        methods.map(([name, { verdict, params }]) =>
          h("li", {}, name, " ", badge(verdict), " ", h("small", {}, settingsOf(params))),
        ),
      ),
      h("div.row", {}, reportLink(id)),
    ];
  }

  function load() {
    fill(element, loading("Loading the verdicts…"));
    return unlessAborted(
      signal,
      content(),
      (parts) => fill(element, parts),
      (error) => fill(element, failure(error, load)),
    );
  }

  fill(parent, element);
  return load();
}
