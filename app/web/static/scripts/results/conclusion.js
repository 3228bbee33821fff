/** What an audit, a what-if, a repair or a comparison came to. The server decides all of it. */

import { onceFinished } from "../batches/finished.js";
import { tabs } from "../batches/frame.js";
import { badge } from "../batches/status.js";
import { h } from "../lib/dom.js";
import { count, counted } from "../lib/format.js";
import { disclosure } from "../widgets/fields.js";
import { terms } from "../widgets/terms.js";
import {
  accuracyBars,
  answerTable,
  classTable,
  costBars,
  differenceTable,
  versions,
} from "./figures.js";
import { STEPS } from "./steps.js";
import { checkList, methodList, verdict } from "./verdict.js";

const SECTIONS = { audit: ofAudit, whatif: ofWhatIf, compare: ofTwoModels, repair: ofTwoModels };

export function conclusionBody(context) {
  const head = tabs(context.evaluation, "Result");
  return onceFinished(context, "conclusion", head, (conclusion, { evaluation }) => ({
    lead: [
      verdict(conclusion.tone, conclusion.verdict, h("p", {}, conclusion.sentence)),
      STEPS[evaluation.analysis](evaluation, conclusion),
    ],
    placedWarning: conclusion.about_others,
    element: h(
      "div.sections",
      {},
      SECTIONS[evaluation.analysis](conclusion, evaluation, context.catalog),
    ),
  }));
}

const section = (title, ...parts) => h("section.card.stack", {}, h("h2", {}, title), parts);

const moreClasses = (more) =>
  more > 0 && h("small", {}, `These changed most. The files have the other ${count(more)}.`);

function wide(element) {
  element.classList.add("wide");
  return element;
}

function ofAudit({ checks, images }, { options, progress }, { methods }) {
  const share = `${count(images)} of ${counted(progress.total, "image")}`;
  return wide(
    section(
      "Each method",
      options.quick && h("p.soft", {}, `This quick audit used ${share}.`),
      methodList(checks, methods),
      terms("Method", "Control map", "Randomised", "Gain"),
    ),
  );
}

function ofWhatIf({ tone, checks, cost, classes, more_classes: more, examples }) {
  return [
    examples.length > 0 &&
      wide(
        section(
          "What the model saw, and what it answered",
          h("div.examples", {}, examples.map(versions)),
          terms("Control", cost && "Flip"),
        ),
      ),
    section(
      "Why this verdict",
      cost?.accuracy && accuracyBars(cost.accuracy, tone),
      checks.map(({ reason }) => h("p.soft", {}, reason)),
      terms("Margin"),
    ),
    cost && section("By class", classTable(classes), moreClasses(more)),
  ];
}

function ofTwoModels(conclusion, { analysis }, catalog) {
  const { checks, findings, figures, examples, images, about_others: aboutOthers } = conclusion;
  const isRepair = analysis === "repair";
  const card = (finding) => findingCard(finding, examples);
  const required = findings.filter((each) => each.is_required);
  const others = findings.filter((each) => !each.is_required);
  const maps = examples.filter((each) => each.finding === null);
  const judges = counted(images, isRepair ? "held-out image" : "image");
  const meaningOf = (name) => catalog.benchmarks.get(name)?.summary;
  return [
    required.length > 0 &&
      wide(section("Before and after", required.map(card), terms("Flip", "Control"))),
    checks.length > 0 &&
      section(`What was checked, on ${judges}`, checkList(checks), isRepair && terms("Held out")),
    figures.length > 0 &&
      section(
        "On the images as they are",
        differenceTable(figures, meaningOf),
        moreClasses(conclusion.more_classes),
        terms("Fixed", "Broken", "Interval"),
      ),
    conclusion.answers && changedAnswers(conclusion, judges),
    maps.length > 0 &&
      wide(
        section(
          "Where each model looks",
          h(
            "p.soft",
            {},
            "First come some images whose answer changed, if any did. The others are those whose " +
              "maps differ most.",
          ),
          h("div.examples", {}, maps.map(versions)),
          terms("Map"),
        ),
      ),
    others.length > 0 &&
      wide(
        section(
          "The other findings",
          aboutOthers && h("p.notice.warning", {}, aboutOthers),
          h(
            "p.soft",
            {},
            "A model should go on relying on real evidence, such as an object’s parts.",
          ),
          disclosure(`Show ${counted(others.length, "finding")}`, others.map(card)),
        ),
      ),
  ];
}

/** A repair's gallery has only the original model, so this list stands in for a comparison's. */
function changedAnswers({ answers, more_answers: more }, judges) {
  const number = answers.length ? count(answers.length + more) : "none";
  return wide(
    section(
      "The answers that changed",
      h("p.soft", {}, `The new model answers differently on ${number} of the ${judges}.`),
      answers.length > 0 && answerTable(answers),
      more > 0 && h("small", {}, `repair.json has the other ${count(more)}.`),
    ),
  );
}

function findingCard({ id, tone, change, sentence, old, new: now }, examples) {
  const example = examples.find((each) => each.finding === id);
  return h(
    "article.before-after",
    { "aria-label": `Finding ${id}` },
    h("div.stack", {}, h("h3.row", {}, id, " ", badge(change, tone)), h("p", {}, sentence)),
    h("div.stack", {}, costBars(old, now, tone)),
    example && versions(example),
  );
}
