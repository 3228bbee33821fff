/** The classes in the address. The page writes an index, and the server reads any other text. */

import { successive, unlessAborted } from "../lib/tasks.js";
import { findClass } from "../server/catalog.js";

const isIndex = (text) => /^\d+$/.test(text);

/** `indexOf` gives a class or null, for an index and for any text that `load` has been given. */
export function addressClasses(model, signal) {
  const answers = new Map();
  const unread = (texts) => texts.filter((text) => text && !isIndex(text) && !answers.has(text));

  async function load(texts) {
    const read = async (text) => answers.set(text, await findClass(model, text, signal));
    await Promise.all(unread(texts).map(read));
  }

  function indexOf(text) {
    if (!isIndex(text)) return answers.get(text)?.index ?? null;
    return Number(text) < model.labels.length ? Number(text) : null;
  }

  return { load, unread, indexOf, refusalOf: (text) => answers.get(text)?.refusal };
}

/** Makes a view's `update` wait for the server, but only if the address has a new name. */
export function afterClasses({ classes }, update, signal) {
  const nextSignal = successive(signal);
  return (params) => {
    const [names, current] = [classes.unread([params.target, params.versus]), nextSignal()];
    const show = () => update(params);
    // If the server does not answer, the view says that the name is ignored.
    return names.length ? unlessAborted(current, classes.load(names), show, show) : show();
  };
}
