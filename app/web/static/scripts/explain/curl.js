/** The shell commands that give what is on screen. */

import { fill, h } from "../lib/dom.js";
import { entriesOf } from "../server/api.js";
import { currentKey } from "../server/key.js";

const WIDTH = 96;
const INPUTS_FILE = "gradsight-inputs.json";

export function commandBox({ image, inputs, inputsPath }) {
  const views = Object.values(inputs).filter((value) => value?.url);
  const code = h("pre", { tabindex: 0, role: "region", "aria-label": "curl commands" });
  const copied = h("span.soft", { role: "status" });
  const where =
    (!image.path || (views.length > 0 && !inputsPath)) &&
    h("small", {}, "Run it in the image’s folder.");

  async function copy() {
    getSelection().selectAllChildren(code);
    try {
      await navigator.clipboard.writeText(code.textContent);
      fill(copied, "Copied");
    } catch {
      // A page on plain HTTP has no `navigator.clipboard`.
      fill(copied, document.execCommand("copy") ? "Copied" : "Selected; copy it with the keyboard");
    }
  }

  const button = h("button", { type: "button", onclick: copy }, "Copy");
  const element = h(
    "section.card.stack.commands",
    {},
    h("header", {}, h("h2", {}, "The same with curl"), copied, button),
    code,
    where,
  );
  return {
    element,
    show(calls) {
      element.hidden = !calls.length;
      fill(code, calls.map((call) => command({ image, views, inputsPath }, call)).join("\n\n"));
      fill(copied);
    },
  };
}

/** An image that the server has is piped in, so that the command runs anywhere. */
function command({ image, views, inputsPath }, { path, imageField, fields, output }) {
  const hasViews = views.some(({ url }) => fields.inputs?.includes(url));
  const authorization = currentKey() ? ['-H "Authorization: Bearer $GRADSIGHT_API_KEY"'] : [];
  const curl = (flags, to) => [
    `curl ${flags} ${quoted(new URL(to, document.baseURI).href)}`,
    ...authorization,
  ];
  const post = wrapped([
    // A refusal's text is worth printing, but must not be saved as the picture.
    ...curl(output ? "-fsS" : "-sS --fail-with-body", path),
    `-F ${quoted(`${imageField}=@${image.path ? "-" : formFile(image.file.name)}`)}`,
    ...entriesOf(fields).map(([name, value]) =>
      name === "inputs" && hasViews ? `-F inputs=@${INPUTS_FILE}` : formField(name, String(value)),
    ),
    ...(output ? [`-o ${quoted(output)}`] : []),
  ]);
  const call = image.path ? `${wrapped(curl("-fsS", image.path))} |\n${post}` : post;
  if (!hasViews) return call;
  const inputs = inputsPath ? curl("-fsS", inputsPath) : printedInputs(fields.inputs, views);
  return `${wrapped([...inputs, `> ${INPUTS_FILE}`])}\n${call}`;
}

/** A view is too long to be curl's argument, so the shell puts it into a file with the others. */
function printedInputs(json, views) {
  const words = json.split(/(data:[^"]*)/).flatMap((part) => {
    const view = views.find(({ url }) => url === part);
    if (!view) return quoted(part);
    return ["'data:;base64,'", `"$(base64 < ${quoted(view.name)} | tr -d '\\n')"`];
  });
  return ["printf %s", ...words];
}

/** After the shell, `-F` has a syntax of its own, in which `@`, `<`, `;` and quotes mean things. */
function formField(name, value) {
  const isPlain = /^[\w.:-]+$/.test(name + value);
  return `${isPlain ? "-F" : "--form-string"} ${quoted(`${name}=${value}`)}`;
}

function formFile(name) {
  return /^\w[\w.-]*$/.test(name) ? name : `"./${name.replace(/["\\]/g, "\\$&")}"`;
}

function quoted(word) {
  return /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;
}

function wrapped([first, ...rest]) {
  const lines = [first];
  for (const part of rest) {
    if (lines.at(-1).length + part.length < WIDTH) lines[lines.length - 1] += ` ${part}`;
    else lines.push(`  ${part}`);
  }
  return lines.join(" \\\n");
}
