/** The meanings of the words that results use, for the views in which they appear. */

import { h } from "../lib/dom.js";

const MEANINGS = {
  Map:
    "The parts of an image that drove the model’s answer. Yellow counts most. In a map of red " +
    "and blue, red raises the answer’s score and blue lowers it.",
  Cue: "Something that recurs in the images of a class, such as an ear or a logo.",
  Shortcut: "What gives the class away here but is no real evidence. That is your call.",
  Control: "A similar change without the suspected thing. Only what goes beyond it counts.",
  Flip: "The change alters an image’s answer, and the control does not.",
  Effect: "On a class’s log-odds, with a 95% interval: +1 multiplies its odds by 2.7.",
  Margin: "A class’s log-odds. The gap is how far an image’s own class leads its rivals in that.",
  Fixed: "The old model got the image wrong, and the new one gets it right.",
  Broken: "The old model got the image right, and the new one gets it wrong.",
  Interval: "Where the true difference lies, with 95% confidence.",
  "Held out": "Images that took no part in the training, and so can judge it.",
  Method: "One way to compute a map.",
  "Control map": "A map that never looks at the model. A method has to do better.",
  Randomised: "With random weights in place of the learnt ones. A true map then changes.",
  Gain: "How much more it hurts to remove a map’s top patches first than last.",
};

export const terms = (...words) => glossary(words.map((word) => [word, MEANINGS[word]]));

/** `entries` are `[word, meaning]`. One with no meaning is left out. */
export function glossary(entries) {
  const entry = ([word, meaning]) => h("div", {}, h("dt", {}, word), " ", h("dd", {}, meaning));
  return h("dl.terms", {}, entries.filter(([, meaning]) => meaning).map(entry));
}
