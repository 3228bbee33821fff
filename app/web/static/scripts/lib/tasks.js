/** Work that can be overtaken. */

/** Gives a function that aborts its last signal and makes a new one. All end with `parent`. */
export function successive(parent = new AbortController().signal) {
  let controller;
  return () => {
    controller?.abort();
    controller = new AbortController();
    return AbortSignal.any([parent, controller.signal]);
  };
}

/** Calls `done` or `failed` with the outcome, and neither if the signal is aborted by then. */
export async function unlessAborted(signal, promise, done, failed) {
  try {
    const result = await promise;
    if (!signal.aborted) done(result);
  } catch (error) {
    if (!signal.aborted) failed(error);
  }
}

export const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));
