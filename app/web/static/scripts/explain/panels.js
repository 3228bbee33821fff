/** The maps side by side. */

import { h } from "../lib/dom.js";
import { loadRefusals } from "../server/catalog.js";
import { glossary } from "../widgets/terms.js";
import { figure } from "./figure.js";
import { panel } from "./panel.js";
import { ask, mapOf } from "./question.js";
import { zoomTogether } from "./stage.js";
import { takesVolumes } from "./tasks.js";

const NEXT_METHODS = ["auto", "gradient", "integrated_gradients", "smoothgrad", "layercam"];
const TERMS = [
  ["Map", "The parts that drove the answer. Each has its own scale, so colours do not compare."],
  ["Method", "One way to compute a map. None is always right, so compare a few."],
  ["Target", "What the map explains, as chosen under Why."],
  ["Sign", "Whether a map has what speaks for the answer, for and against it, or only how much."],
  ["Layer", "Where in the network the map is read. A later one is coarser."],
  ["Dimmed", "Cropped away before the model saw it."],
  ["Robustness", "Whether the map stays put when faint noise is added to the image."],
];
const VOLUME_TERMS = [
  ["Bars", "How much of the map each slice holds. All slices share one scale."],
];

/** `onCalls` gets the API calls behind what is on screen, whenever they change. */
export function panelGrid({ onCalls, ...context }) {
  const { task, sides } = context.subject;
  const obstacle = !sides[0].predictions.length && task.withoutPredictions;
  const grid = h(sides.length > 1 ? "div.panels.paired" : "div.panels", { tabindex: -1 });
  const empty = h("p.empty", {}, obstacle || "No maps. Add a method to draw one.");
  const note = h(
    "div.footnote",
    {},
    glossary([...TERMS, ...task.terms, ...(takesVolumes(sides[0].model) ? VOLUME_TERMS : [])]),
  );
  const zoomAll = zoomTogether(grid);
  const refusals = loadRefusals("methods", sides[0].model.name, context.signal);
  let [panels, question, zoom, refused] = [[], null, 1, new Map()];
  refusals.then((reasons) => (refused = reasons));

  const report = () => onCalls(panels.flatMap((each) => each.calls()));

  function create() {
    const made = panel(
      { ...context, refusals, onCalls: report },
      {
        figure,
        onChange: (map) => ask({ maps: question.maps.with(panels.indexOf(made), map) }),
        onRemove() {
          const place = panels.indexOf(made);
          panels.splice(place, 1)[0].close(); // Here, or the later panels would all be drawn again.
          ask({ maps: question.maps.toSpliced(place, 1) });
          (panels[place] ?? panels.at(-1) ?? grid).focus();
        },
      },
    );
    grid.append(made.element);
    return made;
  }

  function show(next) {
    question = next;
    const maps = obstacle ? [] : question.maps;
    for (const surplus of panels.slice(maps.length)) surplus.close();
    panels = maps.map((_, place) => panels[place] ?? create());
    panels.forEach((each, place) => each.show(question, maps[place], place === 0));
    [empty.hidden, note.hidden] = [panels.length > 0, panels.length === 0];
    zoomAll(zoom);
    report();
  }

  function add() {
    const isUnused = (method) => !question.maps.some((map) => map.method === method);
    const method = NEXT_METHODS.find((each) => isUnused(each) && !refused.has(each)) ?? "auto";
    ask({ maps: [...question.maps, mapOf({ method })] });
    panels.at(-1).focus();
  }

  return {
    element: h("div.maps", {}, grid, empty, note),
    show,
    controls: obstacle
      ? {}
      : {
          add,
          setZoom: (value) => zoomAll((zoom = value)),
          setOpacity: (value) => grid.style.setProperty("--opacity", value),
        },
  };
}
