/**
 * A model's further inputs. The address has them as JSON from name to value. A value is text as it
 * was typed, which the server reads, and a view is `{upload, name}`.
 */

import { bytesIn, toDataUrl } from "../../lib/data.js";
import { json } from "../../server/api.js";
import { isObject, jsonIf } from "../address.js";
import { findUpload, keepUpload, storeUpload } from "../uploads.js";

export const inputsIn = (params) => jsonIf(isObject)(params.inputs) ?? {};

/** The values that a batch gave one of its images. A view gets the name of its input. */
export async function batchInputs(path, signal) {
  async function kept([name, value]) {
    if (!String(value).startsWith("data:")) return [name, value];
    return [name, { upload: await keepUpload(new File([bytesIn(value)], name)), name }];
  }
  const values = await json(path, { signal });
  return Object.fromEntries(await Promise.all(Object.entries(values).map(kept)));
}

/** Gives the values with each view's `url` added. */
export async function loadInputs(values) {
  async function load([name, value]) {
    if (!isObject(value)) return [name, value];
    const url = await toDataUrl(findUpload(value.upload, value.name));
    storeUpload(value.upload);
    return [name, { ...value, url }];
  }
  return Object.fromEntries(await Promise.all(Object.entries(values).map(load)));
}

/** Those of the values that this model takes, as `[name, value]`. */
export const inputsOf = (values, { inputs = {} }) =>
  Object.entries(values).filter(([name]) => Object.hasOwn(inputs, name));

/** The API's field for loaded values, or null if the model takes none of them. */
export function inputsField(values, model) {
  const own = inputsOf(values, model).map(([name, value]) => [name, value?.url ?? value]);
  return own.length ? JSON.stringify(Object.fromEntries(own)) : null;
}

export const valueText = (value) =>
  Array.isArray(value) ? value.flat(Infinity).join(", ") : String(value);
