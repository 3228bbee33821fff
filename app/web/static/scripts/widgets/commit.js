/** When a change to a control, or a click, takes effect. */

const QUIET_MILLISECONDS = 800;
let waiting = null; // While the mouse is down on something clickable: what waits for its click.

/**
 * Calls `commit` with the control's value once the user has settled on it, and gives the control.
 * On a closed list each arrow key is a change, so those wait for Enter, for leaving, or for a pause.
 */
export function onSettled(control, commit) {
  let [isBrowsing, timer] = [false, null];

  function settle() {
    clearTimeout(timer);
    timer = null;
    afterClick(() => control.isConnected && commit(control.value));
  }

  control.addEventListener("keydown", ({ key }) => {
    isBrowsing = control.matches("select") && !["Enter", "Tab"].includes(key);
    if (key === "Enter" && timer) settle();
  });
  control.addEventListener("pointerdown", () => (isBrowsing = false));
  control.addEventListener("blur", () => timer && settle());
  control.addEventListener("change", () => {
    clearTimeout(timer);
    if (isBrowsing) timer = setTimeout(settle, QUIET_MILLISECONDS);
    else settle();
  });
  return control;
}

/**
 * Pressing a button ends the typing in a box. If the page changed then, the button could move from
 * under the mouse and lose its click. So `work` waits, and runs just before the click is handled.
 */
export function afterClick(work) {
  if (waiting) waiting.push(work);
  else work();
}

function release() {
  const works = waiting ?? [];
  waiting = null;
  for (const work of works) work();
}

const onPress = ({ target, button }) =>
  (waiting ??= button === 0 && target.closest("button, summary, a") ? [] : null);
addEventListener("mousedown", onPress, { capture: true });
addEventListener("click", release, { capture: true });
// A press that ends elsewhere has no click.
for (const type of ["mouseup", "dragend"]) addEventListener(type, () => setTimeout(release));

let lastClicked = null;

/**
 * A click often puts another control under the mouse, such as "Stop the upload" where "Start" was.
 * The second click of a double one is not meant for that.
 */
function dropStrayClick(event) {
  const control = event.target.closest("button, a");
  const identity = control?.dataset.key ?? control;
  if (event.detail === 1) lastClicked = identity;
  if (event.detail > 1 && control && identity !== lastClicked) {
    event.preventDefault();
    event.stopPropagation();
  }
}

addEventListener("click", dropStrayClick, { capture: true });
