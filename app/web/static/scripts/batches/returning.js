/** Links that lead away from a batch, and tell the next view the way back. */

import { h } from "../lib/dom.js";
import { link, linkWith } from "../lib/route.js";

/** `back` is this very address, which is only known when the link is used. */
export function linkWithReturn(selector, path, params, attributes, ...children) {
  const leadingBackTo = (back) => link(path, { ...params, back });
  const inAnotherTab = () => leadingBackTo(linkWith({ at: attributes["data-place"] }));
  const element = h(
    selector,
    {
      ...attributes,
      href: inAnotherTab(),
      onpointerdown: () => (element.href = inAnotherTab()),
      onclick: () => (element.href = leadingBackTo(location.hash)),
    },
    children,
  );
  return element;
}

/** Anyone can write an address, so `back` counts only if it stays on this page. */
export const returnAddress = ({ back }, fallback) => (back?.startsWith("#/") ? back : fallback);

/** For a batch's image on its own. `target` is the class to explain, and `box` is erased. */
export function imageParams(evaluation, { position, name, target, box }) {
  const erase = box && JSON.stringify([box]);
  const beside = evaluation.against?.model;
  return { evaluation: evaluation.id, position, name, scored: target, erase, beside };
}

export const imageLink = (selector, evaluation, image, ...rest) =>
  linkWithReturn(selector, "/", imageParams(evaluation, image), ...rest);
