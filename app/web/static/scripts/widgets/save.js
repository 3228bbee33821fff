/** Downloads. They are fetched first, since a plain link cannot carry the key. */

import { h } from "../lib/dom.js";

const KEPT_MILLISECONDS = 60_000;

export function save(content, name) {
  // Of a type that no browser shows, since a blob's address has this page's origin.
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), KEPT_MILLISECONDS);
}
