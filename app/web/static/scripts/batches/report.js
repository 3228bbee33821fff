/** An audit's report, in a sandbox. */

import { h } from "../lib/dom.js";
import { link } from "../lib/route.js";
import { blob } from "../server/api.js";
import { evaluationPath } from "../server/catalog.js";
import { save } from "../widgets/save.js";

export async function reportView({ id, signal }) {
  const file = await blob(`${evaluationPath(id)}/report.html`, { signal });
  // Without a base, the report's links to its own sections would lead to the frame's address.
  const markup = (await file.text()).replace("<head>", '<head><base href="about:srcdoc">');
  const frame = h("iframe", { src: "static/report-frame.html", title: "Audit report" });
  frame.addEventListener(
    "load",
    () => (frame.contentDocument.querySelector("iframe").srcdoc = markup),
  );

  const header = h(
    "header",
    {},
    h("h1", {}, "Audit report"),
    h("a", { href: link(`/batches/${id}`) }, "Back to the batch"),
    h("button", { type: "button", onclick: () => save(file, "report.html") }, "Download"),
  );
  return { title: "Audit report", element: h("div.report.stack", {}, header, frame) };
}
