/** The model of a new batch, the old one in a comparison, and what the server says they suit. */

import { fill, h } from "../../lib/dom.js";
import { record } from "../../lib/route.js";
import { successive, unlessAborted } from "../../lib/tasks.js";
import { loadAnalysesFor, loadModel, loadModelNames } from "../../server/catalog.js";
import { field, modelField, offer, select } from "../../widgets/fields.js";
import { failure } from "../../widgets/notices.js";

/** `onCard(card, analyses)` hears of each model that differs from the last. */
export function modelChoice(served, preset, onCard) {
  const first = served.find((name) => name !== preset.against) ?? served[0];
  const own = modelField(served, first, (model) => (record({ model }), refresh()));
  const [menu, oldMenu] = [own.querySelector("select"), select([], "")];
  const old = field("Old model", oldMenu);
  const trouble = h("div");
  const nextSignal = successive();
  let [kind, card, analyses, loaded] = [null, null, null, null];
  let wantedOld = preset.against;
  oldMenu.addEventListener("change", () => (wantedOld = oldMenu.value));

  /** Asks the server again, since a restart may have changed what it serves. */
  function refresh() {
    const [name, signal] = [menu.value, nextSignal()];

    async function load() {
      const names = await loadModelNames(signal);
      // One that is not served stays chosen, so that no other takes its place unnoticed.
      offer(menu, [...new Set([...names, name])]);
      if (!names.includes(name))
        throw new Error(
          `${name} is not served. Restart the server with it, or choose another model.`,
        );
      return Promise.all([loadModel(name, signal), loadAnalysesFor(name, signal)]);
    }

    function done([next, found]) {
      const describe = (each) => JSON.stringify([each?.name, each?.identity]);
      if (describe(next) !== describe(card)) onCard(next, found);
      [card, analyses] = [next, found];
      draw();
    }

    function failed(error) {
      analyses = null;
      fill(trouble, failure(error, refresh));
    }

    return (loaded = unlessAborted(signal, load(), done, failed));
  }

  function draw() {
    if (!analyses) return;
    const { refusal, against } = analyses.get(kind) ?? {};
    own.firstChild.textContent = against ? "New model" : "Model";
    old.hidden = !against;
    offer(oldMenu, against ?? []);
    if (against?.includes(wantedOld)) oldMenu.value = wantedOld;
    fill(trouble, refusal && h("p.notice.warning", { role: "status" }, refusal));
  }

  async function read() {
    for (let awaited; awaited !== loaded;) await (awaited = loaded);
    if (!analyses) throw new Error("This model cannot be used just now.");
    const { refusal, against } = analyses.get(kind) ?? {};
    if (refusal) throw new Error(refusal);
    return { model: menu.value, against: against && oldMenu.value };
  }

  old.hidden = true;
  return {
    element: h("div.stack", {}, h("div.model-menus", {}, own, old), trouble),
    refresh,
    read,
    showKind: (next) => ((kind = next), draw()),
    choose(name) {
      offer(menu, [...new Set([...[...menu.options].map((each) => each.value), name])]);
      menu.value = name;
    },
  };
}
