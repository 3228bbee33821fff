/** Loading, warning and error states. */

import { fill, h } from "../lib/dom.js";
import { pause } from "../lib/tasks.js";
import { isServerUp } from "../server/api.js";

const WATCH_SECONDS = 2;

export function loading(text) {
  return h("p.loading", { role: "status" }, h("span.spinner"), text);
}

export function warnings(texts) {
  return texts.map((text) => h("p.notice.warning", {}, h("b", {}, "Warning: "), text));
}

/** `retry` is offered only where trying again can help, and is called once an outage is over. */
export function failure(error, retry) {
  function onclick() {
    again.closest("[tabindex]").focus({ preventScroll: true }); // The button is about to go.
    retry();
  }

  const again = retry && error.mayPass && h("button", { type: "button", onclick }, "Try again");
  const element = h("div.notice.error", { role: "alert" }, h("p", {}, error.message), again);
  const isBack = () =>
    element.replaceWith(h("p.notice.info", {}, "The server is back. Try again."));
  if (error.isOutage) afterOutage(element, retry ?? isBack);
  return element;
}

/** Calls `react` when a server that is down answers again, if `notice` is still on screen. */
async function afterOutage(notice, react) {
  if (await isServerUp()) return;
  do await pause(WATCH_SECONDS);
  while (notice.isConnected && !(await isServerUp()));
  if (notice.isConnected) react();
}

/** A button that shows that `work` is under way, and puts its failure in `errors`. */
export function action(label, work, errors, attributes = {}) {
  const button = h("button", { type: "button", onclick: run, ...attributes }, label);

  async function run() {
    if (button.ariaBusy) return; // Not `disabled`, which would drop the keyboard's focus.
    button.ariaBusy = "true";
    fill(errors);
    try {
      await work();
    } catch (error) {
      if (error.name !== "AbortError") fill(errors, failure(error));
    } finally {
      button.ariaBusy = null;
    }
  }

  return button;
}

/** Says which parts of the address were left out, if any. `owner` is what lacks them. */
export function lacking(owner, parts) {
  const text = `The address names what ${owner} lacks, which is left out: ${parts.join(", ")}.`;
  return parts.length > 0 && h("p.notice.warning", {}, text);
}
