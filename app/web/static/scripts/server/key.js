/** The API key, which lives in this tab and travels only in a header. */

import { current, record } from "../lib/route.js";

const STORED_AS = "gradsight.key";
const dialog = document.querySelector("#key-dialog");
const input = dialog.querySelector("input");
const complaint = dialog.querySelector(".error");
const forget = document.querySelector("#forget-key");
let asking = null;

export const currentKey = () => sessionStorage.getItem(STORED_AS);

/** Resolves once there is a key to try in place of `refused`. Requests share one dialog. */
export async function replaceKey(refused, reason) {
  if (currentKey() !== refused) return;
  asking ??= ask(refused && reason).finally(() => (asking = null));
  await asking;
}

async function ask(reason) {
  complaint.textContent = reason;
  complaint.hidden = !reason;
  dialog.returnValue = "";
  while (dialog.returnValue !== "submitted") {
    dialog.showModal();
    await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  }
  sessionStorage.setItem(STORED_AS, input.value.trim());
  input.value = "";
  forget.hidden = false;
}

/** The link that the server prints has its key, which must not stay in an address to be shared. */
function takeKeyFromAddress() {
  const { key } = current().params;
  if (key) {
    sessionStorage.setItem(STORED_AS, key);
    record({ key: null });
  }
  forget.hidden = !currentKey();
}

takeKeyFromAddress();
addEventListener("hashchange", takeKeyFromAddress);
forget.addEventListener("click", () => {
  sessionStorage.clear();
  history.replaceState(null, "", "#/");
  location.reload();
});
