/** Lining up several answers about one image: before and after erasing, or by two models. */

import { classField, nameOf, sameClass } from "../server/catalog.js";
import { matchField } from "./detections.js";
import { boxField } from "./fields.js";
import { swatch } from "./mask.js";

const [MOST_OF_THE_FIRST, MOST_OF_ANOTHER] = [10, 2];

/**
 * Each column is `{side, erasure}`. Each row has a `name`, a cell for each column, and `own`: the
 * same thing in the first model's terms, as a question needs it. Whatever is absent is null. A
 * segmenter's rows have a `swatch`, and count within the question's region if it has one.
 */
export async function loadRows(subject, columns, question) {
  if (subject.task.asks("detection")) return objectRows(subject.sides[0], columns, question);
  const lists = await Promise.all(columns.map((column) => predict(column, question)));
  return classRows(subject, columns, lists, question);
}

const predict = ({ side, erasure }, { box }, others) =>
  side.predict({ ...erasure, ...boxField(box), ...others });

/** The columns are asked in turn, so that an object that is new in two of them has one row. */
async function objectRows(first, columns, question) {
  const rowFor = (object, name, own) => ({ object, name, own, cells: columns.map(() => null) });
  const rows = first.predictions.map((own) => rowFor(own, own.name, own));
  for (const [place, column] of columns.entries()) {
    const known = matchField(rows.map(({ object }) => object));
    for (const found of await predict(column, question, known)) {
      if (found.match === null) rows.push(rowFor(found, `${found.label} (new)`, null));
      rows.at(found.match ?? -1).cells[place] = found;
    }
  }
  return rows;
}

/** A class that leads in one column is looked up in all, however unlikely it is there. */
async function classRows(subject, columns, lists, question) {
  const [{ task }, [first], classes] = [subject, subject.sides, []];
  function add(model, index) {
    const isIt = (known) => sameClass(known.model, known.index, model) === index;
    if (index !== null && !classes.some(isIt)) classes.push({ model, index });
  }
  lists.forEach((list, column) => {
    const leading = list.slice(0, column ? MOST_OF_ANOTHER : MOST_OF_THE_FIRST);
    for (const { index } of leading) add(columns[column].side.model, index);
  });
  for (const index of [question.target, question.versus]) add(first.model, index);

  async function cellsOf({ side }, column) {
    const indices = classes.map(({ model, index }) => sameClass(model, index, side.model));
    const among = (list) => (index) => list.find((found) => found.index === index) ?? null;
    const lacking = indices.filter((index) => index !== null && !among(lists[column])(index));
    if (!lacking.length || !task.asks("target")) return indices.map(among(lists[column]));
    const include = lacking.map(classField).join();
    return indices.map(among(await predict(columns[column], question, { include })));
  }

  const byColumn = await Promise.all(columns.map(cellsOf));
  return classes.map(({ model, index }, row) => {
    const own = sameClass(model, index, first.model);
    const cells = byColumn.map((each) => each[row]);
    return {
      name: nameOf(model.labels, index),
      swatch: swatch(subject, model, index),
      own: own === null ? null : { index: own },
      cells,
    };
  });
}
