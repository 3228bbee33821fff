/** What a new batch is to measure: one of the server's analyses, with its options. */

import { fill, h } from "../../lib/dom.js";
import { capitalised } from "../../lib/format.js";
import { disclosure, field, select } from "../../widgets/fields.js";
import { paramsForm } from "../../widgets/params.js";
import { choices } from "./choices.js";
import { EXTRAS } from "./extras.js";

/** These analyses come first. Any other goes by its name. */
const TITLES = new Map([
  ["maps", "Maps"],
  ["scores", "Scores"],
  ["audit", "Audit"],
  ["discover", "Discovery"],
]);

/** The options that have a control of their own here. */
const LISTS = ["methods", "benchmarks"];
const TICKS = ["quick", "npy"];

const FOR_DISCOVERY =
  "Give it images that the model was not trained on: 30 or more for each class, and better 100.";

/** `onKind` hears of the user's choice. */
export function planForm(catalog, onKind) {
  const names = [...new Set([...TITLES.keys(), ...catalog.analyses.keys()])];
  const plans = new Map(names.map((name) => [name, planOf(catalog.analyses.get(name), catalog)]));
  const radios = new Map();
  const [shown, more] = [h("div.stack"), h("div")];
  let kind;

  function show(next) {
    if (next === kind) return;
    kind = next;
    fill(shown, kind === "discover" && h("p.soft", {}, FOR_DISCOVERY), plans.get(kind).elements);
    fill(more, plans.get(kind).more);
    radios.get(kind).checked = true;
  }

  function option(name) {
    function onchange() {
      show(name);
      onKind(name);
    }

    radios.set(name, h("input", { type: "radio", name: "kind", onchange }));
    const title = h("b", {}, TITLES.get(name) ?? capitalised(name));
    const about = h("small", {}, catalog.analyses.get(name).summary);
    return h("label.chip", {}, radios.get(name), h("span", {}, title, " ", about));
  }

  const group = { role: "radiogroup", "aria-label": "Kind of batch" };
  const element = h("div.stack", {}, h("div.kinds", group, names.map(option)), shown);
  show(names[0]);
  return {
    element,
    more,
    show,
    kind: () => kind,
    read: () => ({ analysis: kind, ...plans.get(kind).read() }),
  };
}

/** `more` has a plain control for each option that the page has no other for. */
function planOf({ options: { properties } }, catalog) {
  const has = (name) => name in properties;
  const lists = new Map(LISTS.filter(has).map((name) => [name, list(name, properties, catalog)]));
  const ticks = new Map(TICKS.filter(has).map((name) => [name, tick(properties[name])]));
  const against = has("against") && select(catalog.models, catalog.models.at(-1));
  const own = [...EXTRAS, ...LISTS, ...TICKS, "against", lists.size > 0 && "params"];
  const others = Object.entries(properties).filter(([name]) => !own.includes(name));
  const rest = paramsForm({ properties: Object.fromEntries(others) });

  // A quick audit takes no benchmarks.
  const [quick, benchmarks] = [ticks.get("quick")?.box, lists.get("benchmarks")?.element];
  if (quick && benchmarks) quick.onchange = () => (benchmarks.hidden = quick.checked);

  function read() {
    const [fields, params] = [rest.fields(), {}];
    if (against) fields.against = against.value;
    for (const [name, { box }] of ticks) fields[name] = box.checked;
    for (const [name, chosen] of lists) {
      if (chosen.element.hidden) continue;
      // The server would take an empty field for the default, which the user has just unticked.
      if (!chosen.names().length && properties[name].default?.length)
        throw new Error(`Tick at least one of the ${name}.`);
      fields[name] = chosen.names().join();
      Object.assign(params, chosen.params());
    }
    return lists.size ? { ...fields, params: JSON.stringify(params) } : fields;
  }

  return {
    elements: [
      against && field("Against", against, "The old model."),
      ...[ticks.get("quick"), ...lists.values(), ticks.get("npy")].map((each) => each?.element),
    ],
    more: others.length > 0 && disclosure("More options", rest.element),
    read,
  };
}

/** With no default the analysis chooses, and may then have its own defaults for the benchmarks. */
function list(name, properties, catalog) {
  const { title, description, default: ticked } = properties[name];
  return choices({
    title,
    hint: !ticked && description,
    entries: catalog[name],
    ticked: ticked ?? [],
    showsDefaults: Boolean(ticked) || name === "methods",
  });
}

function tick({ description, default: checked }) {
  const box = h("input", { type: "checkbox", checked });
  return { box, element: h("label.tick", {}, box, description) };
}
