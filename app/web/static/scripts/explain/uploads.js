/** The user's own images, under ids that the address can hold. */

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
    throw new Error("This tab no longer has the image, and the server keeps none. Choose it again.");
  }
  files.set(id, new File([fromBase64(stored.data)], stored.name));
  return files.get(id);
}

export const fromBase64 = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));

function store(id, file) {
  const reader = new FileReader();
  reader.onload = () => {
    const data = reader.result.slice(reader.result.lastIndexOf(",") + 1);
    try {
      sessionStorage.setItem(STORED_AS, JSON.stringify({ id, name: file.name, data }));
    } catch {
      // This browser allows less. After a reload, `findUpload` says what to do.
    }
  };
  reader.readAsDataURL(file);
}
