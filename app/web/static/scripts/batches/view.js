/** A new batch, beside the earlier ones. */

import { h } from "../lib/dom.js";
import { batchForm } from "./form.js";
import { batchList } from "./list.js";

export function batchesView({ catalog, signal }) {
  const element = h("div.batches", {}, batchForm(catalog, signal), batchList(signal));
  return { title: "Batches", element };
}
