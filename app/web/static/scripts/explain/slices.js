/** A volume's map, a slice at a time. It stands in for a stage. */

import { loadedImage } from "../lib/data.js";
import { fill, h, svg } from "../lib/dom.js";
import { capitalised } from "../lib/format.js";
import { change } from "../lib/route.js";
import { onSettled } from "../widgets/commit.js";
import { select } from "../widgets/fields.js";
import { ask } from "./question.js";
import { emptyStage } from "./stage.js";

// Browsers limit how often the address may change, so it follows the slider only at a pause.
const PAUSE_MILLISECONDS = 120;

/** The answer's `slices`, with its two sheets as pictures. */
export async function loadSlices({ slices }) {
  const [image, overlay] = await Promise.all(
    [slices.image_png, slices.overlay_png].map((png) =>
      loadedImage(`data:image/png;base64,${png}`),
    ),
  );
  return { ...slices, image, overlay };
}

export function sliceStage({ frame }, name) {
  const { element: picture, sheet, say, setShape } = emptyStage(name);
  const slider = h("input", { type: "range", "aria-label": "Slice", oninput });
  const [profile, position, planes] = [h("div.profile"), h("output"), h("div")];
  const controls = h("div.slicer", {}, planes, position, profile, slider);
  const [under, over] = [h("canvas.photo"), h("canvas.overlay")];
  let [slices, wanted, timer] = [null, null, null];
  setShape(frame[2], frame[3]);

  function oninput() {
    const slice = slices.indices[slider.valueAsNumber];
    draw(slider.valueAsNumber);
    clearTimeout(timer);
    const keep = () => slider.isConnected && change({ slice }, { replace: true });
    timer = setTimeout(keep, PAUSE_MILLISECONDS);
  }

  function draw(place) {
    const { width, height, columns, indices, best } = slices;
    const corner = [-(place % columns) * width, -Math.floor(place / columns) * height];
    under.getContext("2d").drawImage(slices.image, ...corner);
    over.getContext("2d").drawImage(slices.overlay, ...corner);
    slider.value = place;
    slider.ariaValueText = `${slices.plane} ${indices[place]}`;
    const noun = slices.plane === "frame" ? "Frame" : "Slice";
    fill(
      position,
      `${noun} ${indices[place]}`,
      place === best && h("span.soft", {}, ", the strongest"),
    );
  }

  /** The file may have slices that the answer skips, so this takes the nearest. */
  function drawWanted() {
    const distances = slices.indices.map((index) => Math.abs(index - wanted));
    draw(wanted === null ? slices.best : distances.indexOf(Math.min(...distances)));
  }

  function show(photo, { slices: next = null, text } = {}) {
    slices = next;
    say(text);
    controls.classList.toggle("waiting", !slices);
    if (!slices) return fill(sheet);
    const { width, height } = slices;
    setShape(width, height);
    for (const canvas of [under, over]) Object.assign(canvas, { width, height });
    const letters = [...slices.edges].map((letter) => h("span", {}, letter));
    fill(sheet, under, over, h("div.edges", {}, letters));
    fill(planes, planeChooser(slices));
    fill(profile, strengthProfile(slices.strengths));
    slider.max = slices.indices.length - 1;
    drawWanted();
  }

  /** `slice` is an index in the file, or null for the strongest. */
  function turnTo(slice) {
    wanted = slice;
    if (slices) drawWanted();
  }

  return { element: [picture, controls], show, turnTo };
}

function planeChooser({ planes, axis }) {
  const label = (number, plane) => (plane === "slice" ? `Axis ${number}` : capitalised(plane));
  const options = Object.entries(planes).map(([number, plane]) => [number, label(number, plane)]);
  const chooser = select(options, axis, { "aria-label": "Plane", "data-key": "plane" });
  return options.length > 1 && onSettled(chooser, (chosen) => ask({ axis: chosen, slice: null }));
}

/** How much of the map each slice holds, with each bar above its place on the slider. */
function strengthProfile(strengths) {
  const d = strengths.map((strength, place) => `M${place} 1v${-strength}`).join("");
  const viewBox = `0 0 ${strengths.length - 1 || 1} 1`;
  return svg(
    "svg",
    { viewBox, preserveAspectRatio: "none", "aria-hidden": "true" },
    svg("path", { d }),
  );
}
