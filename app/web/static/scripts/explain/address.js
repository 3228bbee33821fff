/** Reading the parts of the address. */

/** The parts that say what an embedding is compared with. */
export const REFERENCE = ["reference_sample", "reference_upload", "reference_name", "text"];

/** Gives a function from text to its JSON value, or to null unless that `isRight`. */
export const jsonIf = (isRight) => (text) => {
  try {
    const value = JSON.parse(text);
    return isRight(value) ? value : null;
  } catch {
    return null;
  }
};

export const isObject = (value) =>
  value !== null && typeof value === "object" && !Array.isArray(value);
