/**
 * Shows the view that the address names.
 *
 * A view is `async ({catalog, params, signal}) => {element, title, update}`, and also gets the named
 * parts of its path. It is thrown away and its signal aborted when its path or one of its
 * `identity` parameters changes. Any other change goes to its `update(params)`, which may give a
 * promise. Once that has settled, the page scrolls to the place in the address.
 */

import { PRESET } from "./batches/form/form.js";
import { batchesView } from "./batches/view.js";
import { evaluationView, imagesView } from "./batches/evaluation.js";
import { reportView } from "./batches/report.js";
import { cueView } from "./discovery/cue.js";
import { explainView, IDENTITY } from "./explain/view.js";
import { fill, h } from "./lib/dom.js";
import { keepPlace, leavePlace } from "./lib/place.js";
import { current } from "./lib/route.js";
import { successive, unlessAborted } from "./lib/tasks.js";
import { loadCatalog } from "./server/catalog.js";
import { failure, loading } from "./widgets/notices.js";

const ROUTES = [
  { pattern: /^\/$/, section: "explain", view: explainView, identity: IDENTITY },
  { pattern: /^\/batches$/, section: "batches", view: batchesView, identity: PRESET },
  { pattern: /^\/batches\/(?<id>\w+)$/, section: "batches", view: evaluationView },
  { pattern: /^\/batches\/(?<id>\w+)\/images$/, section: "batches", view: imagesView },
  { pattern: /^\/batches\/(?<id>\w+)\/cues\/(?<cue>[\w-]+)$/, section: "batches", view: cueView },
  { pattern: /^\/batches\/(?<id>\w+)\/report$/, section: "batches", view: reportView },
  { pattern: /^/, view: () => Promise.reject(new Error("There is no such page.")) },
];

const main = document.querySelector("main");
const nextSignal = successive();
let catalog = null;
let shown = {};

function follow() {
  const { path, params } = current();
  const route = ROUTES.find(({ pattern }) => pattern.test(path));
  const key = JSON.stringify([path, route.identity?.map((name) => params[name])]);
  if (key === shown.key && shown.view) keepPlace(params, shown.view.update?.(params));
  else open(key, route, { params, ...path.match(route.pattern).groups, signal: nextSignal() });
}

function open(key, route, context) {
  const focused = main.contains(document.activeElement) ? document.activeElement : null;
  shown = { key };
  leavePlace();
  document.title = "Gradsight";
  for (const tab of document.querySelectorAll("nav [data-section]")) {
    tab.ariaCurrent = tab.dataset.section === route.section ? "page" : null;
  }
  fill(main, loading("Loading…"));
  if (focused) main.focus();

  function done(view) {
    shown.view = view;
    document.title = `${view.title} · Gradsight`;
    fill(main, view.element);
    keepPlace(context.params, view.update?.(context.params));
    if (focused?.dataset.key)
      main.querySelector(`[data-key="${CSS.escape(focused.dataset.key)}"]`)?.focus();
  }

  function failed(error) {
    const home = h("a", { href: route.section === "batches" ? "#/batches" : "#/" }, "Start again");
    shown = {};
    fill(main, h("div.narrow.stack", {}, failure(error, follow), h("p", {}, home)));
  }

  unlessAborted(context.signal, build(route, context), done, failed);
}

async function build(route, context) {
  catalog = await loadCatalog(context.signal, catalog);
  return route.view({ catalog, ...context });
}

addEventListener("hashchange", follow);
follow();
