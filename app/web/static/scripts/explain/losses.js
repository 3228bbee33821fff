/** What a step may have to leave behind. The address names each in `lost`, and the view says so. */

export const LOSSES = new Map([
  ["target", "This model lacks the class that you chose, so the maps explain its own answer."],
  ["versus", "“And not” is cleared, since this model lacks one of the two classes."],
  ["detection", "Another model finds its own objects, so the one that you chose is cleared."],
  ["layer", "This model lacks the layer that you chose, so the usual one is used."],
  ["beside", "The second model is put away, since it has another task."],
  ["region", "The region is cleared, since this model takes none."],
  ["reference", "What the image was compared with is cleared, since this model cannot use it."],
  ["inputs", "The further inputs that this model lacks are cleared."],
  ["drawing", "What you drew is left out, since a map in tiles has no erasing and no region."],
  [
    "file",
    "This is not the file that the link was made with, so its class and drawing are left out.",
  ],
]);

/** The address's `lost`, from whether each was lost. */
export const lost = (checks) =>
  Object.keys(checks)
    .filter((name) => checks[name])
    .join() || null;
