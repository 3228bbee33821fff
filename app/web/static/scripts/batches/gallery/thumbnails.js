/** Thumbnails, fetched when they come into view. An `<img>` cannot send the key by itself. */

import { toDataUrl } from "../../lib/data.js";
import { h } from "../../lib/dom.js";
import { blob } from "../../server/api.js";
import { evaluationPath } from "../../server/catalog.js";
import { currentKey } from "../../server/key.js";

const AT_ONCE = 4; // Of a browser's six connections, so that a click never waits behind them.
const MOST_KEPT = 1000;
/** The latest pictures by API key and path, so that Back shows them at once. */
const kept = new Map();

/** `onError(error, query)` hears of each that fails. */
export function thumbnailLoader(evaluation, onError, signal) {
  const sources = new WeakMap();
  const [waiting, loading] = [new Set(), new Map()];
  const observer = new IntersectionObserver((entries) => {
    for (const { target, isIntersecting } of entries) {
      if (isIntersecting) waiting.add(target);
      else if (!waiting.delete(target)) loading.get(target)?.abort();
    }
    loadMore();
  });
  signal.addEventListener("abort", () => observer.disconnect());

  /** An `<img>` that gets its picture later. `query` has the route's `method`, `box` and `crop`. */
  function picture(selector, position, query = {}) {
    const route = `${evaluationPath(evaluation.id)}/images/${position}/thumbnail`;
    const path = `${route}?${new URLSearchParams(query)}`;
    const image = h(selector, { alt: "", src: kept.get(keyOf(path)) });
    sources.set(image, { path, query });
    if (!image.src) observer.observe(image);
    return image;
  }

  /** Photos go before maps, which may need the model. */
  function loadMore() {
    const isMap = (image) => "method" in sources.get(image).query;
    const next = [...waiting].filter((image) => image.isConnected && !loading.has(image));
    next.sort((a, b) => isMap(a) - isMap(b));
    if (!signal.aborted) next.slice(0, AT_ONCE - loading.size).forEach(load);
  }

  async function load(image) {
    const [{ path, query }, outOfView] = [sources.get(image), new AbortController()];
    const wanted = AbortSignal.any([signal, outOfView.signal]);
    waiting.delete(image);
    loading.set(image, outOfView);
    try {
      image.src = await toDataUrl(await blob(path, { signal: wanted }));
      keep(path, image.src);
    } catch (error) {
      if (!wanted.aborted) {
        image.classList.add("failed");
        onError(error, query);
      }
    }
    if (image.src || !wanted.aborted) {
      observer.unobserve(image);
      waiting.delete(image);
    }
    loading.delete(image);
    loadMore();
  }

  /** Lets go of the pictures under an element that is leaving the page. */
  function forget(element) {
    for (const image of element.querySelectorAll("img")) {
      observer.unobserve(image);
      waiting.delete(image);
      loading.get(image)?.abort();
    }
  }

  /** Asks again for the pictures under an element that have failed. */
  function retry(element) {
    for (const image of element.querySelectorAll("img.failed")) {
      image.classList.remove("failed");
      observer.observe(image);
    }
  }

  return { picture, forget, retry };
}

const keyOf = (path) => `${currentKey()} ${path}`;

function keep(path, dataUrl) {
  kept.set(keyOf(path), dataUrl);
  if (kept.size > MOST_KEPT) kept.delete(kept.keys().next().value);
}
