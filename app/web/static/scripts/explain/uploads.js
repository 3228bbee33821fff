/** The user's own images, under ids that the address can hold. */

import { bytesIn, toDataUrl } from "../lib/data.js";
import { uniqueId } from "../lib/dom.js";
import { checksum } from "./checksum.js";

const STORED_AS = "gradsight.uploads";
const MOST_STORED_BYTES = 3_500_000; // As base64, about what sessionStorage takes.
const files = new Map();

/** Back finds every file again. The id begins with a code of the content, and is new each time. */
export async function keepUpload(file) {
  // A folder, or a file that is gone, cannot be read. The request for it then fails, and says so.
  const bytes = new Uint8Array(await file.arrayBuffer().catch(() => 0));
  const id = `${bytes.length.toString(36)}-${checksum(bytes)}.${uniqueId()}`;
  files.set(id, file);
  return id;
}

export const haveSameContent = (one, other) => one.split(".")[0] === other.split(".")[0];

export function findUpload(id, name) {
  if (files.has(id)) return files.get(id);
  const found = stored().find((each) => each.id === id);
  if (!found) {
    const image = name ? `the image ${name}` : "the image";
    throw new Error(`This tab does not have ${image}, and the server keeps none. Choose it again.`);
  }
  files.set(id, new File([bytesIn(found.url)], found.name));
  return files.get(id);
}

/** For a file that the server has read, so that a reload finds it. The oldest ones make room. */
export async function storeUpload(id) {
  const file = files.get(id);
  if (!file || file.size > MOST_STORED_BYTES) return;
  try {
    const newest = { id, name: file.name, size: file.size, url: await toDataUrl(file) };
    let room = MOST_STORED_BYTES;
    const all = [newest, ...stored().filter((each) => each.id !== id)];
    sessionStorage.setItem(
      STORED_AS,
      JSON.stringify(all.filter(({ size }) => (room -= size) >= 0)),
    );
  } catch {
    // This browser allows less. After a reload, `findUpload` says what to do.
  }
}

const stored = () => JSON.parse(sessionStorage.getItem(STORED_AS)) ?? [];
