/** An evaluation's images, a page at a time. The server filters and sorts them. */

import { fill, h } from "../../lib/dom.js";
import { count, counted } from "../../lib/format.js";
import { change, record } from "../../lib/route.js";
import { successive, unlessAborted } from "../../lib/tasks.js";
import { blob, json } from "../../server/api.js";
import { evaluationPath } from "../../server/catalog.js";
import { action, failure, lacking, loading } from "../../widgets/notices.js";
import { save } from "../../widgets/save.js";
import { terms } from "../../widgets/terms.js";
import { isUnfinished, onReturn } from "../status.js";
import { pager } from "./pager.js";
import { classNamer, NO_FILTERS, PAGE, queryOf, readSelection } from "./selection.js";
import { thumbnailLoader } from "./thumbnails.js";
import { tile } from "./tile.js";
import { galleryToolbar } from "./toolbar.js";

const REST_PER_LOAD = 10; // So that following a long run takes a tenth of the time at most.

/** With a `cue`, only the images that have it. `onDraw` gets what each drawing rests on. */
export function gallery({ catalog, evaluation, cue, signal, recheckStatus, onDraw }) {
  const path = evaluationPath(evaluation.id);
  const toolbar = galleryToolbar(signal);
  const thumbnails = thumbnailLoader(evaluation, onThumbnailError, signal);
  const [total, grid] = [h("h2", { "aria-live": "polite" }), h("ul.tiles")];
  const [remarks, errors] = [h("div.stack"), h("div.errors")];
  const footer = h("div", {}, loading("Loading…"));
  const onchange = () => change({ maps: mapsBox.checked ? "on" : "off" }, { replace: true });
  const mapsBox = h("input", { type: "checkbox", onchange });
  const mapsChip = h("label.chip", { hidden: true });
  const mapTerms = Object.assign(terms("Map"), { hidden: true });
  const clear = h("button.quiet", { type: "button", hidden: true, onclick }, "Clear the filters");
  const nextSignal = successive(signal);
  let [params, selection, tiles] = [{}, null, new Map()];
  let [counts, isLoading, restUntil, mapsAreRefused] = [null, false, 0, false];

  const version = () => `${evaluation.status} ${evaluation.progress.done}`;

  /**
   * The counts are fetched again only when the run has gone on. The page is that of the image
   * `locate`, if there is one, which later images may have pushed to another.
   */
  async function fetchAll(wanted, locate, current) {
    const fetchPage = (page) => {
      const query = queryOf(wanted, { offset: (page - 1) * PAGE, limit: PAGE, locate });
      return json(`${path}/images?${query}`, { signal: current });
    };
    const of = version();
    const [listing, table] = await Promise.all([
      fetchPage(wanted.page),
      counts?.of === of ? counts.table : json(`${path}/confusion`, { signal: current }),
    ]);
    const pages = Math.max(1, Math.ceil(listing.total / PAGE));
    const isLocated = listing.located !== null;
    const page = isLocated ? Math.floor(listing.located / PAGE) + 1 : Math.min(wanted.page, pages);
    return {
      of,
      table,
      page,
      pages,
      isLocated,
      listing: page !== wanted.page ? await fetchPage(page) : listing,
    };
  }

  function load(locate = null) {
    const wanted = readSelection(params, { evaluation, catalog, cue });
    const [current, began] = [nextSignal(), performance.now()];
    isLoading = true;

    function done(found) {
      if (found.isLocated && found.page !== wanted.page) {
        wanted.page = found.page;
        params = { ...params, page: String(found.page) };
        record({ page: found.page });
      }
      [selection, counts, isLoading, grid.ariaBusy] = [wanted, found, false, null];
      restUntil = began + REST_PER_LOAD * (performance.now() - began);
      draw(found);
      show(evaluation); // It may have ended meanwhile, and then no poll follows.
    }

    function failed(error) {
      [isLoading, grid.ariaBusy] = [false, null];
      // The images stay through an outage, unless they would pass for the answer to new choices.
      if (!error.mayPass || JSON.stringify(wanted) !== JSON.stringify(selection)) {
        drawTiles([], {});
        fill(total);
      }
      fill(footer, failure(error, load));
      if (error.status === 404) recheckStatus();
    }

    return unlessAborted(current, fetchAll(wanted, locate, current), done, failed);
  }

  function draw({ table, listing, page, pages }) {
    const isFiltered = ["only", "truth", "predicted"].some((name) => selection[name] !== null);
    const all = counted(cue?.images ?? table.images, "image");
    const { mapMethod, showsMaps, isCostly, ignored } = selection;
    toolbar.show(selection, evaluation, table, listing.numbers);
    onDraw?.({ evaluation, table, selection });
    clear.hidden = !(isFiltered || selection.search);
    const heading = clear.hidden ? all : `${count(listing.total)} of ${all}`;
    if (total.textContent !== heading) fill(total, heading);
    mapsChip.hidden = mapMethod === null;
    mapsBox.checked = showsMaps;
    mapTerms.hidden = !showsMaps;
    mapsText.data = `Maps by ${mapMethod}${isCostly ? " (slow)" : ""}`;
    const missingPages = page < selection.page ? [`page ${selection.page}`] : [];
    fill(remarks, lacking("this batch", [...ignored, ...missingPages]));
    const shownMap = showsMaps && !mapsAreRefused ? mapMethod : null;
    drawTiles(listing.images, { mapMethod: shownMap, nameOf: classNamer(table.classes) });
    const empty = !listing.total && h("p.empty", {}, whyEmpty(table, evaluation));
    fill(footer, empty, pages > 1 && pager(page, pages));
  }

  /** A tile that has not changed is kept, with its pictures and the focus. */
  function drawTiles(images, options) {
    const before = tiles;
    tiles = new Map(
      images.map((image) => {
        const key = JSON.stringify([image, options.mapMethod]);
        return [key, before.get(key) ?? tile(image, { evaluation, cue, thumbnails, ...options })];
      }),
    );
    for (const [key, element] of before) if (!tiles.has(key)) thumbnails.forget(element);
    if ([...before.keys()].join() === [...tiles.keys()].join()) return;
    const anchor = [...before.values()].find((each) => each.getBoundingClientRect().bottom > 0);
    const top = grid.getBoundingClientRect().top < 0 ? anchor?.getBoundingClientRect().top : null;
    fill(grid, [...tiles.values()]);
    // While a run goes on, new images must not push away those that the user is looking at.
    if (top != null && anchor.isConnected && isUnfinished(evaluation))
      scrollBy(0, anchor.getBoundingClientRect().top - top);
  }

  /** A refusal of one map holds for all, as when the batch's model is no longer served. */
  function onThumbnailError(error, { method }) {
    if (error.status === 404) recheckStatus();
    if (!errors.firstChild) fill(errors, failure(error, retryThumbnails));
    if (method && error.status === 409 && !mapsAreRefused) {
      mapsAreRefused = true;
      load();
    }
  }

  function retryThumbnails() {
    mapsAreRefused = false;
    fill(errors);
    thumbnails.retry(grid);
    load();
  }

  function onclick() {
    change(NO_FILTERS);
    toolbar.element.querySelector("select").focus();
  }

  async function download() {
    save(await blob(`${path}/images.csv?${queryOf(selection)}`), `${cue?.id ?? "images"}.csv`);
  }

  function show(next) {
    evaluation = next;
    const isResting = isUnfinished(next) && performance.now() < restUntil;
    if (counts?.of !== version() && !isLoading && !isResting) load();
  }

  function update(next) {
    params = next;
    grid.ariaBusy = "true";
    if (!mapsAreRefused) fill(errors);
    return load(params.at?.match(/^image-(\d{1,9})$/)?.[1]);
  }

  // Meanwhile the batch's model may have been served again.
  onReturn(() => mapsAreRefused && retryThumbnails(), signal);

  const mapsText = new Text();
  mapsChip.append(mapsBox, mapsText);
  const tools = h("div.row", {}, mapsChip, action("Download this list", download, errors));
  const head = h(
    "div.card.stack",
    { "data-place": "gallery" },
    toolbar.element,
    h("header", {}, h("div.row", {}, total, clear), tools),
    mapTerms,
  );
  const parts = [head, remarks, errors, grid, footer];
  return { element: h("section.gallery.stack", { "aria-label": "Images" }, parts), show, update };
}

function whyEmpty(table, evaluation) {
  if (table.images) return "No image fits these choices.";
  return isUnfinished(evaluation)
    ? "Images appear here as they are measured."
    : "The batch ended before any image was measured.";
}
