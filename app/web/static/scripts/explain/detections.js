/** A detector's objects, on the photo and in a request. */

import { svg } from "../lib/dom.js";
import { areaOf } from "./erasing/boxes.js";
import { longerSide } from "./erasing/marks.js";
import { pathOf } from "./erasing/outline.js";

/** The API's field for matching an answer's detections with these. */
export const matchField = (detections) => ({
  match: JSON.stringify(detections.map(({ label, box }) => ({ label, box }))),
});

/** The place of the smallest detection around the point, or null. */
export function detectionAt([x, y], detections) {
  const around = detections.filter(
    ({ box }) => box[0] <= x && x <= box[2] && box[1] <= y && y <= box[3],
  );
  return around.sort((a, b) => areaOf(a.box) - areaOf(b.box))[0]?.place ?? null;
}

/** The detections as numbered boxes. */
export function detectionBoxes(detections, chosen, frame) {
  const size = longerSide(frame) / 22;
  return detections.map(({ box, place }) =>
    svg(
      place === chosen ? "g.detection.chosen" : "g.detection",
      {},
      edgesOf(box),
      svg("text", { x: box[0] + size / 4, y: box[1] + size, "font-size": size }, place),
    ),
  );
}

/** A segmenter's region looks like the chosen detection, since each is what was asked about. */
export const regionBox = (box) => svg("g.detection.chosen", {}, edgesOf(box));

export const cueBox = ({ box }) => svg("g.detection", {}, edgesOf(box));

const edgesOf = (box) => ["path.halo", "path"].map((kind) => svg(kind, { d: pathOf([box]) }));
