/** Geometry. A box is `[left, top, right, bottom]`, and a shape is a list of boxes. */

export const areaOf = ([left, top, right, bottom]) => (right - left) * (bottom - top);

/** The shape's boxes must not overlap, which those from `union` never do. */
export const totalArea = (shape) => shape.reduce((sum, box) => sum + areaOf(box), 0);

/** The part of the shape that is inside `frame`. */
export function clipped(shape, frame) {
  const clip = (edge, side) => (side < 2 ? Math.max : Math.min)(edge, frame[side]);
  return shape.map((box) => box.map(clip)).filter(hasArea);
}

export const hasArea = ([left, top, right, bottom]) => left < right && top < bottom;

export const isBox = (value) =>
  Array.isArray(value) && value.length === 4 && value.every(Number.isFinite) && hasArea(value);

/** The same pixels as boxes that do not overlap. It sweeps from the top to the bottom. */
export function union(shape) {
  const edges = [...new Set(shape.flatMap((box) => [box[1], box[3]]))].sort((a, b) => a - b);
  const waiting = shape.toSorted((a, b) => b[1] - a[1]);
  const result = [];
  let [crossing, above] = [[], new Map()];
  edges.slice(1).forEach((bottom, band) => {
    const top = edges[band];
    while (waiting.at(-1)?.[1] === top) crossing.push(waiting.pop());
    crossing = crossing.filter((box) => box[3] > top);
    const here = new Map();
    for (const [left, right] of spansOf(crossing)) {
      const key = `${left} ${right}`;
      if (!above.has(key)) result.push([left, top, right, bottom]);
      const box = above.get(key) ?? result.at(-1);
      box[3] = bottom;
      here.set(key, box);
    }
    above = here;
  });
  return result;
}

function spansOf(boxes) {
  const spans = [];
  for (const [left, , right] of boxes.toSorted((a, b) => a[0] - b[0])) {
    const last = spans.at(-1);
    if (last && left <= last[1]) last[1] = Math.max(last[1], right);
    else spans.push([left, right]);
  }
  return spans;
}
