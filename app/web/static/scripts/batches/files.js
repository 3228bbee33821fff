/** Choosing a batch's images: files, a folder or one archive. */

import { fill, h } from "../lib/dom.js";
import { bytes, counted } from "../lib/format.js";
import { acceptDrops } from "../widgets/drop.js";
import { fileButton } from "../widgets/fields.js";
import { failure } from "../widgets/notices.js";

const ARCHIVE = /\.(zip|tar|tgz|tar\.gz)$/i;
// Only what is surely no image. Anything else that is unreadable gets a row that says so.
const NO_IMAGE =
  /(^|\/)(\.|__MACOSX\/|@eaDir\/)|(^|\/)(Thumbs\.db|DICOMDIR)$|\.(csv|tsv|txt|md|json|xml|ini)$/i;

export function batchFiles(onChange, signal) {
  const status = h("div", { role: "status" }, "or drop images, a folder or an archive here");
  let fields = null;

  function choose(files) {
    const kept = files.filter(({ name }) => !NO_IMAGE.test(name));
    const isArchive = kept.length === 1 && ARCHIVE.test(kept[0].name);
    const size = bytes(kept.reduce((sum, file) => sum + file.size, 0));
    const leftOut = files.length - kept.length;
    fields = kept.length ? { [isArchive ? "archive" : "images"]: kept } : null;
    fill(
      status,
      h("b.name", {}, kept.length === 1 ? kept[0].name : counted(kept.length, "image")),
      `, ${size}`,
      leftOut > 0 && h("small", {}, `Left out: ${counted(leftOut, "file")} of another kind.`),
    );
    onChange();
  }

  function onDrop(transfer) {
    const unreadable = (error) => fill(status, failure(error));
    Promise.all([...transfer.items].map(filesOf)).then((lists) => choose(lists.flat()), unreadable);
  }

  const onFolder = (files) =>
    choose(byName(files.map((file) => renamed(file, file.webkitRelativePath))));
  const buttons = [
    fileButton("button", "Choose files", choose, { multiple: true }),
    fileButton("button", "Choose a folder", onFolder, { webkitdirectory: true }),
  ];
  acceptDrops(onDrop, signal);
  return { element: h("div.dropzone", {}, h("div.row", {}, buttons), status), read: () => fields };
}

async function filesOf(item) {
  const entry = item.webkitGetAsEntry();
  if (entry?.isDirectory) return byName(await walk(entry));
  return item.kind === "file" ? [item.getAsFile()] : [];
}

async function walk(entry) {
  if (entry.isFile) return [renamed(await called(entry, "file"), entry.fullPath.slice(1))];
  const [reader, found] = [entry.createReader(), []];
  for (let some; (some = await called(reader, "readEntries")).length;) {
    found.push(await Promise.all(some.map(walk)));
  }
  return found.flat(2);
}

const called = (object, method) =>
  new Promise((resolve, reject) => object[method](resolve, reject));

/** The path is kept, since folders that are named after classes serve as labels. */
const renamed = (file, path) => new File([file], path);

const byName = (files) => files.sort((a, b) => (a.name < b.name ? -1 : 1));
