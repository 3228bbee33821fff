/** The user's questions, each of which one of the server's analyses answers. */

import { capitalised } from "../lib/format.js";

/** `noun` names a batch of that kind. The form offers these first, and in this order. */
export const QUESTIONS = new Map([
  [
    "maps",
    {
      title: "See where it looks",
      noun: "Maps of",
      about: "Draws a map of what drove each answer. With labels, it also shows the mistakes.",
    },
  ],
  [
    "audit",
    {
      title: "Check the maps",
      noun: "Audit of",
      about: "Tests which ways of drawing a map can be trusted on this model.",
    },
  ],
  [
    "discover",
    {
      title: "Find what it has learnt",
      noun: "Discovery on",
      about:
        "Finds the marks and backgrounds that it relies on. Use images that it was not trained " +
        "on, 30 or more a class.",
    },
  ],
  [
    "whatif",
    {
      title: "Test a suspicion",
      noun: "What-if on",
      about: "Changes one thing in every image, and shows whether the answers follow.",
    },
  ],
  [
    "compare",
    {
      title: "Compare two models",
      noun: "Comparison on",
      about: "Says whether a new model may replace an old one, and which answers changed.",
    },
  ],
]);

const REPAIR = {
  title: "Repair the model",
  noun: "Repair on",
  about:
    "Trains a copy of the model to ignore a finding, and leaves the original as it is. Its " +
    "training images serve best.",
};

/** Any other analysis, such as a plugin's, goes by its name, and has the server's `summary`. */
export function questionOf(analysis, summary) {
  const title = capitalised(analysis);
  const known = analysis === "repair" ? REPAIR : QUESTIONS.get(analysis);
  return known ?? { title, noun: `${title} of`, about: summary };
}
