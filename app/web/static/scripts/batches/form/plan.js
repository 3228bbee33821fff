/** The options of one of the server's analyses. All but a few have defaults, and are put away. */

import { h } from "../../lib/dom.js";
import { paramsForm } from "../../widgets/params.js";
import { choices } from "./choices.js";
import { EXTRAS } from "./extras.js";
import { FINDING_OPTIONS } from "./findings.js";
import { CHANGE_OPTIONS, suspicionForm } from "./suspicion.js";

/** The options that have a control of their own here. */
export const LISTS = ["methods", "benchmarks"];
const TICKS = ["quick", "npy"];
/** The form has the old model's menu, and only a command can fail by a gate. */
const LEFT_OUT = ["against", "gate"];

/** `preset` is what the address has filled in. */
export function planOf({ name: kind, options: { properties } }, catalog, preset) {
  const has = (name) => name in properties;
  const lists = new Map(
    LISTS.filter(has).map((name) => [name, list(properties[name], name, catalog, preset)]),
  );
  const ticks = new Map(TICKS.filter(has).map((name) => [name, tick(properties[name])]));
  const suspicion = kind === "whatif" && !preset.from && suspicionForm(preset);
  const own = [
    ...[...EXTRAS, ...LISTS, ...TICKS, ...LEFT_OUT],
    ...(lists.size ? ["params"] : []),
    ...(kind === "whatif" ? [...CHANGE_OPTIONS, ...FINDING_OPTIONS] : []),
    ...(preset.from ? FINDING_OPTIONS : []),
  ];
  const others = Object.entries(properties).filter(([name]) => !own.includes(name));
  const rest = paramsForm({ properties: Object.fromEntries(others) });
  rest.element.classList.add("wide");
  const needsRest = kind === "repair"; // With no batch to take them from, its findings are a file.

  // A quick audit takes no benchmarks.
  const [quick, benchmarks] = [ticks.get("quick")?.box, lists.get("benchmarks")?.element];
  if (quick && benchmarks) quick.onchange = () => (benchmarks.hidden = quick.checked);

  function read() {
    const [fields, params] = [{ ...rest.fields(), ...(suspicion && suspicion.read()) }, {}];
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

  const more = [...lists.values(), ticks.get("npy")].map((each) => each?.element);
  return {
    essentials: [ticks.get("quick")?.element, suspicion?.element, needsRest && rest.element],
    more: [more, !needsRest && rest.element],
    read,
    showTerms: (terms) => suspicion && suspicion.showTerms(terms),
    showCard: (card) => rest.hide(uselessFor(card)),
    showRefusals: (refusals) =>
      lists.forEach((each, name) => each.showRefusals(refusals.get(name) ?? new Map())),
  };
}

/** The options that, by its card, mean nothing for this model. */
function uselessFor({ asks, takes, tiles }) {
  return [
    ...["versus", "weights", "box", "detection"].filter((name) => !asks.includes(name)),
    ...(takes === "pictures" ? ["skip_bands"] : []),
    ...(tiles.refusal ? ["tiles"] : []),
  ];
}

const HINTS = {
  methods: "A method is one way to compute a map; auto picks one that suits the network.",
  benchmarks: "A benchmark scores a map.",
};

/** With no default the analysis chooses, and may then have its own defaults for the benchmarks. */
function list({ title, description, default: ticked }, name, catalog, preset) {
  const audited = name === "methods" && preset.method;
  return choices({
    title,
    hint: ticked ? HINTS[name] : description,
    entries: catalog[name],
    ticked: audited ? [audited] : (ticked ?? []),
    values: audited ? { [audited]: settingsIn(preset) } : {},
    showsDefaults: Boolean(ticked) || name === "methods",
  });
}

function settingsIn({ settings = "{}" }) {
  try {
    return { ...JSON.parse(settings) };
  } catch {
    throw new Error("The settings in this address are not JSON.");
  }
}

function tick({ description, default: checked }) {
  const box = h("input", { type: "checkbox", checked });
  return { box, element: h("label.tick", {}, box, description) };
}
