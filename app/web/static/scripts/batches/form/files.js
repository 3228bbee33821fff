/** Choosing a batch's images: files, a folder, one archive, or those of an earlier batch. */

import { fill, h } from "../../lib/dom.js";
import { bytes, count, counted } from "../../lib/format.js";
import { link } from "../../lib/route.js";
import { successive, unlessAborted } from "../../lib/tasks.js";
import { fileButton } from "../../widgets/fields.js";
import { failure } from "../../widgets/notices.js";
import { titleOf } from "../status.js";
import { byKind } from "./kinds.js";

const MOST_FILES = 5000; // Chromium sends this many, and gives up on 20,000.
const MOST_WEIGHED = 500; // Reading a file's size holds up the page.
const MOST_NAMED = 3;

/** A file is `{file, name}`. Its name is its path, since folders named after classes are labels. */
export function batchFiles(fileKinds, onChange) {
  const status = h("div", { role: "status" });
  const nextSignal = successive();
  let fields = null;

  function show(chosen, ...text) {
    nextSignal();
    fields = chosen;
    fill(status, text);
  }

  function choose({ image = [], archive = [], sidecar = [], other = [] }) {
    const isArchive = !image.length && archive.length > 0;
    const [sent, leftOut] = isArchive ? [archive, other] : [image, [...archive, ...other]];
    const refusal = refusalOf(sent.length, sidecar.length, isArchive);
    if (refusal) show(null, failure(new Error(refusal)));
    else {
      const size = () => sent.reduce((sum, { file }) => sum + file.size, 0);
      show(
        { [isArchive ? "archive" : "images"]: sent, sidecars: sidecar },
        h("b.name", {}, sent.length === 1 ? sent[0].name : counted(sent.length, "image")),
        sent.length <= MOST_WEIGHED && `, ${bytes(size())}`,
        sidecar.length > 0 && h("small", {}, `May hold labels or boxes: ${namesOf(sidecar)}.`),
        leftOut.length > 0 && h("small", {}, `Left out: ${namesOf(leftOut)}.`),
      );
    }
  }

  /** `files` may be a promise. Whatever is shown in the meantime overtakes it. */
  function sort(files) {
    show(null, "Reading…");
    onChange();
    const sorted = Promise.resolve(files).then((found) => byKind(found, fileKinds));
    unlessAborted(nextSignal(), sorted, choose, clear);
  }

  function onDrop(transfer) {
    sort(Promise.all([...transfer.items].map(filesOf)).then((found) => found.flat()));
  }

  /** Takes an earlier batch's images in place of an upload. */
  function reuse(evaluation) {
    const title = h("a.name", { href: link(`/batches/${evaluation.id}`) }, titleOf(evaluation));
    const images = h("b", {}, counted(evaluation.progress.total, "image"));
    show({ source: evaluation.id }, images, " from ", title, ", with any labels and boxes");
  }

  const clear = (error) =>
    show(null, error ? failure(error) : "or drop images, a folder or an archive here");
  const onFiles = (files) => sort(files.map(named));
  const buttons = [
    fileButton("button", "Choose files", onFiles, { multiple: true }),
    fileButton("button", "Choose a folder", onFiles, { webkitdirectory: true }),
  ];
  clear();
  const element = h("div.dropzone", {}, h("div.row", {}, buttons), status);
  return { element, onDrop, reuse, clear, read: () => fields };
}

function refusalOf(sent, sidecars, isArchive) {
  if (!sent) return "There is no image among these files.";
  if (isArchive && sent > 1) return `These are ${sent} archives, and a batch takes one.`;
  if (sent + sidecars <= MOST_FILES) return null;
  const limit = `The page takes up to ${count(MOST_FILES)} separate files.`;
  return `${limit} Put these ${count(sent + sidecars)} in a zip or tar archive.`;
}

function namesOf(files) {
  const names = files.slice(0, MOST_NAMED).map(({ name }) => name.split("/").at(-1));
  const more = files.length - names.length;
  return `${names.join(", ")}${more ? ` and ${count(more)} more` : ""}`;
}

const named = (file) => ({ file, name: file.webkitRelativePath || file.name });

function filesOf(item) {
  const entry = item.webkitGetAsEntry();
  if (entry?.isDirectory) return walk(entry);
  return item.kind === "file" ? [named(item.getAsFile())] : [];
}

async function walk(entry) {
  if (entry.isFile) return [{ file: await called(entry, "file"), name: entry.fullPath.slice(1) }];
  const [reader, found] = [entry.createReader(), []];
  for (let some; (some = await called(reader, "readEntries")).length;) {
    found.push(await Promise.all(some.map(walk)));
  }
  return found.flat(2);
}

const called = (object, method) =>
  new Promise((resolve, reject) => object[method](resolve, reject));
