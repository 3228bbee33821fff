/** A share from 0 to 1, as a bar beside its figure. */

import { h } from "../lib/dom.js";

export function bar(share) {
  const element = h("span.bar");
  element.style.setProperty("--share", share ?? 0);
  return element;
}
