/** The tools that draw on the pictures, and the pen that all pictures share. */

import { fill, h } from "../../lib/dom.js";
import { ask } from "../question.js";
import { detectionAt } from "../detections.js";
import { markHistory } from "./history.js";
import { longerSide } from "./marks.js";

const HINTS = {
  box: "Drag over a picture to erase a box. The arrow keys and Enter work too.",
  brush: "Paint over a picture to erase. The arrow keys and Enter work too.",
  region: "Drag a box over the region to explain. The arrow keys and Enter work too.",
  none: "Choose Box or Brush, and draw on a picture to see what the model says without that part.",
};

/** `onTool` gets the tool's name, or null while a finger is to scroll the page. */
export function eraseTools({ task, frame, sides }, signal, onTool) {
  const history = markHistory();
  const status = h("p.outcome", { role: "status" });
  let outcome = null;

  const size = h("input", { type: "range", min: 2, max: 30, value: 8, "aria-label": "Brush size" });
  const pen = {
    tool: null,
    get radius() {
      return Math.ceil((longerSide(frame) * size.valueAsNumber) / 200);
    },
    draw: (mark) => (pen.tool === "region" ? ask({ box: mark }) : history.add(mark)),
    erase: history.add,
    say: (text) => fill(status, text),
    pick(point) {
      const detection = detectionAt(point, task.asks("detection") ? sides[0].predictions : []);
      if (detection !== null) ask({ detection });
    },
  };

  const button = (label, onclick, title) => h("button", { type: "button", onclick, title }, label);
  const toolButton = (tool, label) => [
    tool,
    button(label, () => take(pen.tool === tool ? null : tool)),
  ];
  const tools = new Map([toolButton("box", "Box"), toolButton("brush", "Brush")]);
  if (task.asks("box")) tools.set(...toolButton("region", "Pick a region"));
  const [undo, redo] = [
    button("Undo", history.undo, "Ctrl+Z"),
    button("Redo", history.redo, "Ctrl+Shift+Z"),
  ];
  const clear = button("Clear", history.clear);

  function take(tool) {
    pen.tool = tool;
    for (const [name, each] of tools) each.ariaPressed = String(name === tool);
    size.hidden = tool !== "brush";
    fill(status, outcome ?? HINTS[tool ?? "none"]);
    onTool(tool);
  }

  function onkeydown(event) {
    const isTyping = event.target.matches("input:not([type=range], [type=checkbox])");
    if (isTyping || !(event.ctrlKey || event.metaKey) || event.key.toLowerCase() !== "z") return;
    event.preventDefault();
    (event.shiftKey ? history.redo : history.undo)();
  }

  document.addEventListener("keydown", onkeydown, { signal });
  take(matchMedia("(pointer: coarse)").matches ? null : "box");
  return {
    pen,
    region: tools.get("region"),
    element: h(
      "section.card.tools",
      { "aria-label": "What if" },
      h(
        "div.row",
        { role: "group", "aria-label": "Erase" },
        h("b", {}, "Erase"),
        tools.get("box"),
        tools.get("brush"),
        size,
      ),
      h("div.row.steps", {}, undo, redo, clear),
      status,
    ),
    show({ marks }) {
      history.show(marks);
      // Not `disabled`, which would drop the keyboard's focus after the last step.
      undo.ariaDisabled = String(!history.canUndo());
      redo.ariaDisabled = String(!history.canRedo());
      clear.ariaDisabled = String(!marks.length);
    },
    /** What erasing did, in a sentence, or null if nothing is erased. */
    showOutcome(text) {
      outcome = text;
      fill(status, outcome ?? HINTS[pen.tool ?? "none"]);
    },
  };
}
