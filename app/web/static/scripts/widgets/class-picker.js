/** A search box over a model's labels, after ARIA's combobox pattern. */

import { fill, h, uniqueId } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { folded, nameOf } from "../server/catalog.js";
import { afterClick } from "./commit.js";

const MOST_SHOWN = 50;

/**
 * `onPick` gets an index, or null for an emptied box. `aliases` are each class's synonyms, and
 * `first` top the list before any typing. With `keepsText`, what was typed and not picked stays in
 * the box, where `typed` reads it. `whyExcluded` is said of the class that `show` rules out.
 */
export function classPicker({ label, placeholder, labels, aliases = [], first = [], ...options }) {
  const { onPick, keepsText = false, noun = "class", whyExcluded } = options;
  const list = h("ul.options", {
    id: uniqueId(),
    role: "listbox",
    "aria-label": label,
    tabindex: -1,
  });
  const input = h("input", {
    id: uniqueId(),
    role: "combobox",
    "aria-controls": list.id,
    "aria-autocomplete": "list",
    autocomplete: "off",
    spellcheck: "false",
    placeholder,
    onfocus: () => input.select(),
    onclick: () => list.hidden && open(""),
    oninput: () => open(input.value),
    onblur,
    onkeydown,
  });
  const names = labels.map((each, index) => [each, ...(aliases[index] ?? [])].map(folded));
  let [chosen, excluded, matches, active] = [null, null, [], -1];

  function open(text) {
    const all = search(names, folded(text), first);
    const found = all.filter((index) => index !== excluded);
    matches = found.slice(0, MOST_SHOWN);
    const more = found.length - matches.length;
    const remark = more
      ? `${count(more)} more; type to narrow them`
      : !found.length && (all.length ? whyExcluded : `No such ${noun}`);
    fill(
      list,
      matches.map((index) => option(index, folded(text))),
      remark && h("li.soft", { role: "presentation" }, remark),
    );
    setOpen(true);
    activate(text.trim() ? 0 : -1);
  }

  function option(index, text) {
    const attributes = { id: `${list.id}-${index}`, role: "option", onclick: () => pick(index) };
    const matched = names[index].findIndex((name) => name.includes(text));
    const synonym = matched > 0 && h("small", {}, aliases[index][matched - 1]);
    return h(
      "li",
      attributes,
      h("span", {}, labels[index], " ", synonym),
      " ",
      h("small", {}, `#${index}`),
    );
  }

  function activate(place) {
    active = place < matches.length ? place : -1;
    matches.forEach((_, each) => (list.children[each].ariaSelected = String(each === active)));
    input.setAttribute("aria-activedescendant", list.children[active]?.id ?? "");
    list.children[active]?.scrollIntoView({ block: "nearest" });
  }

  function onkeydown(event) {
    if (event.key === "Tab" && active >= 0) return pick(matches[active]);
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.isComposing || !(step || ["Enter", "Escape"].includes(event.key))) return;
    event.preventDefault();
    if (step) {
      if (list.hidden) open("");
      activate(Math.min(Math.max(active + step, 0), matches.length - 1));
    } else if (event.key === "Escape") close();
    else if (active >= 0) pick(matches[active]);
    else if (!input.value.trim()) pick(null);
    if (list.hidden) input.select(); // So that typing starts a new search.
  }

  function onblur() {
    if (keepsText && typed()) setOpen(false);
    else if (input.value.trim() || chosen === null) close();
    else afterClick(() => pick(null));
  }

  const chosenName = () => (chosen === null ? "" : nameOf(labels, chosen));
  const typed = () => (input.value === chosenName() ? "" : input.value.trim());

  function pick(index) {
    chosen = index;
    close();
    onPick(index);
  }

  /** Half-typed text goes, since the box must name the class that the maps explain. */
  function close() {
    input.value = chosenName();
    setOpen(false);
  }

  function setOpen(isOpen) {
    if (!isOpen) {
      active = -1;
      input.removeAttribute("aria-activedescendant");
    }
    list.hidden = !isOpen;
    input.ariaExpanded = String(isOpen);
  }

  list.addEventListener("mousedown", (event) => event.preventDefault()); // Keeps the focus.
  close();
  return {
    element: h("div.field.picker", {}, h("label", { for: input.id }, label), input, list),
    typed,
    show(index, butNot = null) {
      [chosen, excluded] = [index, butNot];
      close();
    },
  };
}

/** The whole name first, then the index, a word, a word's start, any part, and all of the words. */
function search(classes, typed, first) {
  const text = typed.replace(/^label:\s*/, "");
  if (!text) return [...new Set([...first, ...classes.keys()])];
  // The box itself shows a label that repeats as "crane #1".
  const asIndex = text.replace(/^(.*#|index:)\s*/, "");
  const words = (asIndex === text && text.match(/[\p{L}\p{N}]+/gu)) || [];
  const rank = (name) => {
    if (name === text) return 0;
    if (` ${name} `.includes(` ${text} `)) return 2;
    if (` ${name}`.includes(` ${text}`)) return 3;
    if (name.includes(text)) return 4;
    return words.length && words.every((word) => name.includes(word)) ? 5 : Infinity;
  };
  const ranks = classes.map(([label, ...synonyms], index) =>
    Math.min(
      rank(label),
      ...synonyms.map((each) => rank(each) + 0.5),
      asIndex === String(index) ? 1 : Infinity,
    ),
  );
  return [...ranks.keys()].filter((i) => ranks[i] < Infinity).sort((a, b) => ranks[a] - ranks[b]);
}
