/** A batch's report, in a sandbox. */

import { h } from "../lib/dom.js";
import { link } from "../lib/route.js";
import { blob } from "../server/api.js";
import { evaluationPath } from "../server/catalog.js";
import { save } from "../widgets/save.js";
import { loadEvaluation } from "./frame.js";
import { returnAddress } from "./returning.js";

export async function reportView({ id, params, signal }) {
  const { status, files } = await loadEvaluation(id, signal);
  if (!files.includes("report.html")) throw new Error("This kind of batch has no report.");
  if (status !== "succeeded")
    throw new Error(`There is no report: the batch’s status is ${status}.`);
  const file = await blob(`${evaluationPath(id)}/report.html`, { signal });
  // Without a base, the report's links to its own sections would lead to the frame's address.
  const markup = (await file.text()).replace("<head>", '<head><base href="about:srcdoc">');
  const frame = h("iframe", { src: "static/report-frame.html", title: "Report" });
  frame.addEventListener(
    "load",
    () => (frame.contentDocument.querySelector("iframe").srcdoc = markup),
  );

  const header = h(
    "header",
    {},
    h("h1", {}, "Report"),
    h("a", { href: returnAddress(params, link(`/batches/${id}`)) }, "Back to the batch"),
    h("button", { type: "button", onclick: () => save(file, "report.html") }, "Download"),
  );
  return { title: "Report", element: h("div.report.stack", {}, header, frame) };
}
