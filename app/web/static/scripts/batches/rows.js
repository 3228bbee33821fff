/** An evaluation's rows: reading them without holding up the page, and picking from them. */

import { breathe } from "../lib/tasks.js";
import { request, unreachable } from "../server/api.js";
import { evaluationPath } from "../server/catalog.js";

const LINES_AT_ONCE = 2000;

const hasScore = (row) => row.score !== null;
const byScore = (direction) => (a, b) =>
  hasScore(b) - hasScore(a) || direction * (a.score - b.score);

/** Every benchmark scores higher for better, errors such as infidelity included. */
export const ORDERS = new Map([
  ["worst", { title: "Worst first", compare: byScore(1) }],
  ["best", { title: "Best first", compare: byScore(-1) }],
  ["upload", { title: "As uploaded" }],
  ["unscored", { title: "Only unscored", keep: (row) => !hasScore(row) }],
  ["warned", { title: "Only warned", keep: (row) => row.warnings.length > 0, compare: byScore(1) }],
]);

export async function loadRows(id, signal) {
  const response = await request(`${evaluationPath(id)}/results.jsonl`, { signal });
  const rows = [];
  for await (const line of linesOf(response)) {
    const { details, ...row } = JSON.parse(line); // The details hold curves, and most of the bytes.
    if (rows.push(row) % LINES_AT_ONCE === 0) await breathe();
  }
  return rows;
}

/** With no `method`, those of `methods`, which leaves out an audit's controls. */
export function pickRows(rows, methods, { benchmark, method, order, search }) {
  const { keep = () => true, compare } = ORDERS.get(order);
  const wanted = new Set(method ? [method] : methods);
  const text = search.trim().toLowerCase();
  const mentions = (row) =>
    !text || `${row.name}\n${row.target_label ?? ""}`.toLowerCase().includes(text);
  const found = rows.filter(
    (row) => row.benchmark === benchmark && wanted.has(row.method) && keep(row) && mentions(row),
  );
  return compare ? found.sort(compare) : found;
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read().catch(unreachable)).done;) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    yield* lines;
  }
}
