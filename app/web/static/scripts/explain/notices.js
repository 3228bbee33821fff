/** What is said above the maps: where the image is from, and what was left out of the address. */

import { fill, h } from "../lib/dom.js";
import { linkWith } from "../lib/route.js";
import { originNotice } from "./origin.js";

export function noticeList(subject) {
  const element = h("div.stack.notices", { "aria-live": "polite" });

  function show(params, question) {
    const complaints = [...subject.complaints, ...question.complaints].map(complaint);
    fill(element, originNotice(params, subject, question), complaints);
  }

  return { element, show };
}

function complaint({ text, parts }) {
  const href = parts && linkWith(Object.fromEntries(parts.map((name) => [name, null])));
  return h("p.notice.warning", {}, text, " ", href && h("a", { href }, "Dismiss"));
}
