/** An evaluation's images, a page at a time. */

import { fill, h } from "../lib/dom.js";
import { count, figure } from "../lib/format.js";
import { change, link } from "../lib/route.js";
import { unlessAborted } from "../lib/tasks.js";
import { failure, loading } from "../widgets/notices.js";
import { scrollingTable } from "../widgets/table.js";
import { rowFilters } from "./filters.js";
import { loadRows, pickRows } from "./rows.js";
import { isUnfinished } from "./status.js";

const PAGE = 25;
const HEADINGS = ["Image", "Explained class", "Method", "Score", "Notes"];
const REST_PER_LOAD = 10; // So that following a long run takes a tenth of the time at most.

export function resultsTable(evaluation, signal) {
  const filters = rowFilters(evaluation);
  const [body, errors] = [h("div.stack"), h("div")];
  let [rows, params] = [null, {}];
  let [loaded, isLoading, restUntil] = [null, false, 0];

  function show(next) {
    evaluation = next;
    filters.offer(evaluation);
    const [version, began] = [`${next.status} ${next.progress.done}`, performance.now()];
    if (isLoading || version === loaded || (isUnfinished(next) && began < restUntil)) return;
    isLoading = true;
    const loadingRows = loadRows(next.id, signal).finally(() => {
      isLoading = false;
      restUntil = began + REST_PER_LOAD * (performance.now() - began);
    });

    function done(found) {
      [rows, loaded] = [found, version];
      fill(errors);
      draw();
      show(evaluation); // It may have ended meanwhile, and then no poll follows.
    }

    unlessAborted(signal, loadingRows, done, (error) =>
      fill(
        errors,
        failure(error, () => show(evaluation)),
      ),
    );
  }

  function draw() {
    const wanted = filters.show(params);
    if (!rows) return fill(body, loading("Loading the results…"));
    const found = pickRows(rows, evaluation.methods, wanted);
    if (!found.length) return fill(body, h("p.empty", {}, whyEmpty(rows, evaluation)));
    const pages = Math.ceil(found.length / PAGE);
    const page = Math.min(Math.max(parseInt(params.page) || 1, 1), pages);
    const shown = found
      .slice((page - 1) * PAGE, page * PAGE)
      .map((row) => tableRow(row, evaluation));
    fill(body, scrollingTable("Results", HEADINGS, shown), pager(page, pages, found.length));
  }

  function update(next) {
    params = next;
    draw();
  }

  const element = h(
    "section.card.stack.results",
    {},
    h("h2", {}, "Images"),
    filters.element,
    errors,
    body,
  );
  return { element, show, update };
}

function whyEmpty(rows, evaluation) {
  if (rows.length) return "No image fits these choices.";
  return isUnfinished(evaluation)
    ? "Images appear here as they are scored."
    : "No image was scored.";
}

function tableRow(row, evaluation) {
  const { position, name, method, target } = row;
  const href = link("/", { evaluation: evaluation.id, position, name, scored: target });
  const hasMaps = target !== null && evaluation.methods.includes(method);
  const isMistaken = row.truth !== null && row.predicted !== null && row.truth !== row.predicted;
  return h(
    "tr",
    {},
    h(
      "th.name",
      { scope: "row" },
      hasMaps ? h("a", { href, "data-key": `${position} ${method}` }, name) : name,
    ),
    h("td.name", {}, row.target_label, isMistaken && h("small.remark", {}, "misclassified")),
    h("td", {}, method),
    h("td.figure", {}, figure(row.score)),
    h(
      "td.notes",
      {},
      row.error && h("small.fault", {}, row.error),
      row.warnings.map((text) => h("small", {}, text)),
    ),
  );
}

function pager(page, pages, total) {
  function turn(label, to) {
    const isPossible = to >= 1 && to <= pages && to !== page;
    const onclick = () => isPossible && change({ page: to });
    return h(
      "button",
      { type: "button", "data-key": label, "aria-disabled": String(!isPossible), onclick },
      label,
    );
  }

  const [first, last] = [(page - 1) * PAGE + 1, Math.min(page * PAGE, total)];
  const span = `${count(first)} to ${count(last)} of ${count(total)}`;
  const buttons = [
    turn("First", 1),
    turn("Previous", page - 1),
    turn("Next", page + 1),
    turn("Last", pages),
  ];
  return h("footer", {}, h("span.soft", {}, span), pages > 1 && h("div.row", {}, buttons));
}
