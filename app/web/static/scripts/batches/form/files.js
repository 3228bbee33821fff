/** Choosing a batch's images: files, a folder, one archive, a URL, or those of an earlier batch. */

import { fill, h } from "../../lib/dom.js";
import { bytes, count, counted } from "../../lib/format.js";
import { link } from "../../lib/route.js";
import { field, fileButton } from "../../widgets/fields.js";
import { failure } from "../../widgets/notices.js";
import { titleOf } from "../status.js";
import { withKinds } from "./kinds.js";

const MOST_FILES = 5000; // Chromium sends this many, and gives up on 20,000.
const MOST_WEIGHED = 500; // Reading a file's size holds up the page.
const MOST_NAMED = 3;
const MOST_LOOSE = 6; // More files than this that were chosen together are removed together.

/**
 * A file is `{file, name, kind}`. Its name is its path, since folders named after classes are labels.
 * Each choice adds to the earlier ones. `onOwnFiles` hears that no earlier batch's are used.
 */
export function batchFiles({ fileKinds, allowedUrls }, onOwnFiles) {
  const url = h("input", { placeholder: allowedUrls[0], autocomplete: "off", oninput: onUrl });
  const stored = field("Or the URL of a folder", url, `Under ${allowedUrls.join(" or ")}`);
  const [status, chips, errors] = [h("div", { role: "status" }), h("div.row.chosen"), h("div")];
  let [groups, earlier, fields, reading] = [[], null, null, 0];

  function draw() {
    const removable = (title, remove) => {
      const onclick = () => (remove(), fill(errors), draw(), buttons[0][0].focus());
      const attributes = { type: "button", "aria-label": `Remove ${title}`, onclick };
      return h("button", attributes, h("span.name", {}, title), " ×");
    };
    const without = (group) => () => (groups = groups.filter((each) => each !== group));
    fill(
      chips,
      groups.map((group) => removable(group.title, without(group))),
    );
    fields = null;
    if (reading) fill(status, "Reading…");
    else if (earlier) showEarlier();
    else if (groups.length) showOwn(groups.flatMap((group) => group.files));
    else fill(status, "or drop them here, or one archive");
  }

  function showEarlier() {
    const title = h("a.name", { href: link(`/batches/${earlier.id}`) }, titleOf(earlier));
    const images = h("b", {}, counted(earlier.progress.total, "image"));
    fields = { source: earlier.id };
    fill(
      status,
      images,
      " from ",
      title,
      h("small", {}, "With their labels. Any images that you choose replace them."),
    );
  }

  function showOwn(files) {
    const kinds = Object.groupBy(files, ({ kind }) => kind);
    const { image = [], archive = [], sidecar = [], other = [] } = kinds;
    const isArchive = !image.length && archive.length > 0;
    const [sent, leftOut] = isArchive ? [archive, other] : [image, [...archive, ...other]];
    const refusal = refusalOf(sent.length, sidecar.length, isArchive);
    if (refusal) return fill(status, failure(new Error(refusal)));
    const size = () => sent.reduce((sum, { file }) => sum + file.size, 0);
    fields = { [isArchive ? "archive" : "images"]: sent, sidecars: sidecar };
    fill(
      status,
      h("b.name", {}, sent.length === 1 ? sent[0].name : counted(sent.length, "image")),
      sent.length <= MOST_WEIGHED && `, ${bytes(size())}`,
      sidecar.length > 0 && h("small", {}, `May hold labels or boxes: ${namesOf(sidecar)}.`),
      leftOut.length > 0 && h("small", {}, `Left out: ${namesOf(leftOut)}.`),
    );
  }

  /** `files` may be a promise. */
  async function add(files) {
    reading += 1;
    fill(errors);
    draw();
    try {
      const sorted = await withKinds(await files, fileKinds);
      const hasImages = sorted.some(({ kind }) => kind === "image" || kind === "archive");
      if (earlier && !hasImages)
        throw new Error("These are no images. Other labels or boxes go under More options.");
      groups.push(...groupsOf(withoutRepeats(sorted, groups)));
      earlier = null;
      onOwnFiles();
    } catch (error) {
      fill(errors, failure(error));
    }
    reading -= 1;
    draw();
  }

  function onUrl() {
    earlier = null;
    onOwnFiles();
    draw();
  }

  /** With files and a URL, the server says that it takes only one of them. */
  const read = () => (url.value.trim() ? { ...fields, url: url.value.trim() } : fields);

  function onDrop(transfer) {
    add(Promise.all([...transfer.items].map(filesOf)).then((found) => found.flat()));
  }

  /** Takes an earlier batch's images in place of an upload. */
  function reuse(evaluation) {
    earlier = evaluation;
    draw();
  }

  const onFiles = (files) => add(files.map(named));
  const buttons = [
    fileButton("button", "Choose images", onFiles, { multiple: true }),
    fileButton("button", "Choose a folder", onFiles, { webkitdirectory: true }),
  ];
  draw();
  return {
    element: h(
      "div.dropzone",
      {},
      h("div.row", {}, buttons),
      status,
      chips,
      errors,
      allowedUrls.length > 0 && stored,
    ),
    onDrop,
    reuse,
    isEmpty: () => !(earlier || reading || groups.length || url.value),
    read,
  };
}

/** A file that is chosen a second time counts once. */
function withoutRepeats(files, groups) {
  const known = Map.groupBy(
    groups.flatMap((group) => group.files),
    ({ name }) => name,
  );
  const isSame = (a, b) => a.size === b.size && a.lastModified === b.lastModified;
  return files.filter(
    ({ name, file }) => !known.get(name)?.some((each) => isSame(each.file, file)),
  );
}

/** What can be removed by itself: a folder, a loose file, or many loose files. */
function groupsOf(files) {
  const loose = files.filter(({ name }) => !name.includes("/")).length;
  const groupOf = ({ name }) => {
    if (name.includes("/")) return `${name.split("/")[0]}/`;
    return loose > MOST_LOOSE ? counted(loose, "file") : name;
  };
  return [...Map.groupBy(files, groupOf)].map(([title, own]) => ({ title, files: own }));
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
