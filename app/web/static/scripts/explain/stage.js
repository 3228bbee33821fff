/** A picture that can be zoomed and drawn on. It stays in place while what it shows is replaced. */

import { fill, h, svg } from "../lib/dom.js";
import { drawingOn } from "./erasing/drawing.js";
import { layer, outline } from "./erasing/outline.js";

const KEYS = "The arrow keys move a cursor, and Enter begins and ends a box or a stroke.";

/** Without a `pen` it can only be looked at. */
export function stage({ frame }, pen, name) {
  const [pictures, marks] = [h("div"), svg("g")];
  const { element, sheet, say, setShape } = emptyStage(name);
  if (pen) {
    sheet.setAttribute("role", "application");
    sheet.ariaLabel = `${name}. ${KEYS}`;
  }
  sheet.append(pictures, layer(frame, marks, pen && drawingOn(sheet, frame, pen)));
  setShape(frame[2], frame[3]);
  return {
    element,
    /** The server gives a photo and its overlay one geometry, so they only need the same box. */
    show(photo, { overlay, text } = {}) {
      fill(pictures, h("img.photo", { src: photo, alt: "" }), overlay);
      say(text);
    },
    mark: (erased, ...others) => fill(marks, others, erased.length > 0 && outline(erased, frame)),
  };
}

/** The `sheet` is for the picture, and scrolls within the `viewport`. */
export function emptyStage(name) {
  const sheet = h("div.sheet", { tabindex: 0, role: "group", "aria-label": name });
  const [viewport, message] = [h("div.viewport", {}, sheet), h("div.message")];
  const element = h("div.stage", {}, viewport, message);
  return {
    element,
    sheet,
    viewport,
    say: (text) => fill(message, text),
    setShape: (width, height) => element.style.setProperty("--shape", width / height),
  };
}

/**
 * Makes the stages in `container` pan together, and gives the function that sets their zoom.
 * That may also take the place to look at, in shares of the picture.
 */
export function zoomTogether(container) {
  const viewports = () => [...container.querySelectorAll(".viewport")];
  const [placed, widths] = [new WeakMap(), new WeakMap()];
  const offset = (viewport) => `${viewport.scrollLeft} ${viewport.scrollTop}`;
  let centre = [0.5, 0.5];

  function align(except) {
    for (const each of viewports().filter((viewport) => viewport !== except)) {
      const [x, y] = [centre[0] * each.scrollWidth, centre[1] * each.scrollHeight];
      each.scrollTo(x - each.clientWidth / 2, y - each.clientHeight / 2);
      placed.set(each, offset(each));
      widths.set(each, each.scrollWidth);
    }
  }

  function onScroll({ target }) {
    if (!target.matches(".viewport") || placed.get(target) === offset(target)) return;
    if (widths.get(target) !== target.scrollWidth) return align(); // A new size has moved it.
    placed.delete(target);
    centre = [
      (target.scrollLeft + target.clientWidth / 2) / target.scrollWidth,
      (target.scrollTop + target.clientHeight / 2) / target.scrollHeight,
    ];
    align(target);
  }

  // A turned phone, or a picture of another shape, keeps the same place in view.
  new ResizeObserver(() => align()).observe(container);
  container.addEventListener("scroll", onScroll, { capture: true });
  return (zoom, place = centre) => {
    centre = place;
    container.style.setProperty("--zoom", zoom);
    container.classList.toggle("zoomed", zoom > 1);
    align();
  };
}
