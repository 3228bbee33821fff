/** The user's own images, under ids that the address can hold. */

import { bytesIn, toDataUrl } from "../lib/data.js";
import { uniqueId } from "../lib/dom.js";

const STORED_AS = "gradsight.upload";
const MOST_STORED_BYTES = 3_500_000; // As base64, about what sessionStorage takes.
const files = new Map();

/** Back finds every file again. A reload finds the last one, if it is small enough. */
export function keepUpload(file) {
  const id = uniqueId();
  files.set(id, file);
  sessionStorage.removeItem(STORED_AS);
  if (file.size <= MOST_STORED_BYTES) store(id, file);
  return id;
}

export function findUpload(id) {
  if (files.has(id)) return files.get(id);
  const stored = JSON.parse(sessionStorage.getItem(STORED_AS));
  if (stored?.id !== id) {
    throw new Error(
      "This tab no longer has the image, and the server keeps none. Choose it again.",
    );
  }
  files.set(id, new File([bytesIn(stored.url)], stored.name));
  return files.get(id);
}

async function store(id, file) {
  try {
    sessionStorage.setItem(
      STORED_AS,
      JSON.stringify({ id, name: file.name, url: await toDataUrl(file) }),
    );
  } catch {
    // This browser allows less. After a reload, `findUpload` says what to do.
  }
}
