/** Dropping files anywhere on the page. */

/** Until the signal is aborted, `onDrop` gets each drop's DataTransfer. */
export function acceptDrops(onDrop, signal) {
  const highlight = (isOn) => document.body.classList.toggle("dropping", isOn);
  const on = (type, react) => {
    const listener = (event) => event.dataTransfer?.types.includes("Files") && react(event);
    document.addEventListener(type, listener, { signal });
  };

  // A map that is dragged by accident would otherwise land as the next image.
  on("dragstart", (event) => event.preventDefault());
  on("dragleave", (event) => highlight(event.relatedTarget !== null));
  on("dragover", (event) => {
    event.preventDefault();
    highlight(true);
  });
  on("drop", (event) => {
    highlight(false);
    if (event.target.matches?.("input[type=file]")) return;
    event.preventDefault();
    onDrop(event.dataTransfer);
  });
}
