/** Sending a new batch, and showing how far the upload has got. */

import { fill, h, uniqueId } from "../../lib/dom.js";
import { bytes } from "../../lib/format.js";
import { successive, unlessAborted } from "../../lib/tasks.js";
import { entriesOf, json, request } from "../../server/api.js";
import { evaluationPath } from "../../server/catalog.js";
import { reportingTo } from "../../server/upload.js";
import { failure } from "../../widgets/notices.js";

const SURELY_UNSENT_SECONDS = 2; // An upload with this much left cannot end while it is cut off.

/** `read(signal)` gives the form's fields, or throws. */
export function submission(read, onSent) {
  const start = h("button.primary", {}, "Start");
  const state = h("div.stack");
  const nextSignal = successive();
  let last = null;

  /** Sending the same form again after a lost answer finds the first evaluation, by its key. */
  async function send(stopped, onProgress) {
    const fields = await read(stopped);
    stopped.throwIfAborted();
    const text = JSON.stringify(fields, (_, value) =>
      value instanceof File ? idOf(value) : value,
    );
    if (last?.text !== text) last = { text, key: uniqueId() };
    try {
      return await upload(fields, last.key, stopped, onProgress);
    } catch (error) {
      if (error.status === 0) await checkReadable(fields);
      throw error;
    }
  }

  function onsubmit(event) {
    event.preventDefault();
    if (start.hidden) return;
    const current = nextSignal();
    const meter = h("progress", { "aria-label": "Upload" });
    const sent = h("span.soft", {}, "Uploading…");
    const onclick = () => (stop(), start.focus());
    const button = h("button", { type: "button", onclick }, "Stop the upload");
    start.hidden = true;
    const hint = h("small", {}, "Going to another view stops it too.");
    fill(state, meter, h("div.row", {}, button, sent), hint);
    button.focus();

    function onProgress(loaded, total) {
      meter.value = loaded / total;
      const part = `Uploaded ${bytes(loaded)} of ${bytes(total)}`;
      fill(sent, loaded < total ? part : "The server is checking the batch…");
    }

    function done(evaluation) {
      last = null;
      reset();
      onSent(evaluation);
    }

    function failed(error) {
      reset(failure(error));
      start.focus();
    }

    unlessAborted(current, send(current, onProgress), done, failed);
  }

  function reset(notice) {
    start.hidden = false;
    fill(state, notice);
  }

  function stop() {
    if (!start.hidden) return reset();
    last = null; // That key's evaluation, if there is one, is about to be deleted.
    nextSignal();
    reset(
      h("p.notice.info", { role: "status" }, "The upload was stopped, so no batch is started."),
    );
  }

  return { element: h("div.stack.sending", {}, state, start), onsubmit, stop };
}

/**
 * The server keeps a batch that it has received whole, even if nobody waits for its answer. So an
 * upload that is `stopped` is cut off only while much of it is left. Otherwise it is let through,
 * and its batch is deleted.
 */
async function upload(fields, key, stopped, onProgress) {
  const [cut, began] = [new AbortController(), performance.now()];

  function watch(loaded, total) {
    const secondsLeft = ((performance.now() - began) / 1000) * ((total - loaded) / loaded);
    if (!stopped.aborted) onProgress(loaded, total);
    else if (loaded > 0 && secondsLeft > SURELY_UNSENT_SECONDS) cut.abort();
  }

  const options = { headers: { "Idempotency-Key": key }, transport: reportingTo(watch) };
  const evaluation = await json("v1/evaluations", { fields, signal: cut.signal, ...options });
  if (stopped.aborted) await request(evaluationPath(evaluation.id), { method: "DELETE" });
  return evaluation;
}

/** A browser will not send a file that has changed on disk, and reports that as a network error. */
async function checkReadable(fields) {
  for (const [, value] of entriesOf(fields)) {
    const file = value.file ?? value;
    if (!(file instanceof File)) continue;
    try {
      await file.slice(0, 1).arrayBuffer();
    } catch {
      const advice = "remove it here, and choose it again";
      throw new Error(`${value.name} has changed or moved since it was chosen; ${advice}.`);
    }
  }
}

const ids = new WeakMap();
const idOf = (file) => ids.get(file) ?? ids.set(file, uniqueId()).get(file);
