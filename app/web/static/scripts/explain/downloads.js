/** A map as files. */

import { bytesIn } from "../lib/data.js";
import { fill, h } from "../lib/dom.js";
import { unlessAborted } from "../lib/tasks.js";
import { disclosure } from "../widgets/fields.js";
import { action } from "../widgets/notices.js";
import { save } from "../widgets/save.js";
import { checksum } from "./checksum.js";

/** The formats that put a map back in its image's place, for the answers that have one. */
const PLACED = [
  {
    label: "Map as GeoTIFF",
    suffix: "tif",
    format: "geotiff",
    suits: (answer) => answer.georeferenced,
  },
  { label: "Map as NIfTI", suffix: "nii.gz", format: "nifti", suits: (answer) => answer.has_nifti },
];

export function downloads(subject, side, methods) {
  const errors = h("div");
  let drawing;

  function offer({ label, suffix, format, suits }) {
    async function download() {
      const { path, fields, answer } = await drawing.map;
      const drawnAgain = format && (await side.send(path, { ...fields, format }));
      save(drawnAgain?.content ?? bytesIn(answer.overlay_png), fileName(subject, fields, suffix));
    }
    return { button: action(label, download, errors, { hidden: Boolean(suits) }), suits };
  }

  /** A method that wraps another, as SmoothGrad does, has channels only if that one has. */
  const hasChannels = (method, params) =>
    methods.get(method).per_channel &&
    (!params?.method || hasChannels(params.method, params.method_params));

  const offers = [
    ...PLACED,
    { label: "Overlay PNG", suffix: "png" },
    { label: "Gray PNG", suffix: "heatmap.png", format: "heatmap" },
    { label: "Values NPY", suffix: "npy", format: "npy" },
    {
      label: "Channels NPY",
      suffix: "channels.npy",
      format: "npy_channels",
      suits: ({ method, params }) => !subject.isTiled && hasChannels(method, params),
    },
  ].map(offer);
  const buttons = offers.map(({ button }) => button);
  const element = disclosure("Download", h("div.row", {}, buttons), errors);

  function done({ answer }) {
    for (const { button, suits } of offers) button.hidden = Boolean(suits) && !suits(answer);
  }

  return {
    element,
    show(next) {
      drawing = next;
      element.hidden = false;
      fill(errors);
      unlessAborted(drawing.signal, drawing.map, done, () => (element.hidden = true));
    },
  };
}

/** The calls that give a map's files, and the figures under it. `answer` is null until it comes. */
export function mapCalls(subject, { path, fields, answer }) {
  const call = ({ format, suffix }) => ({
    path,
    imageField: "image",
    fields: { ...fields, format },
    output: fileName(subject, fields, suffix),
  });
  return [
    { format: "png", suffix: "png" },
    ...PLACED.filter(({ suits }) => answer && suits(answer)),
    ...(answer?.bands || answer?.inputs ? [{ format: "json", suffix: "json" }] : []),
  ].map(call);
}

/**
 * Such as `cat.gradcam.281-not-287.png`. Two maps never share a name: whatever else sets one apart
 * from its method's plain map goes into a short code before the suffix.
 */
export function fileName({ image, sides, isTiled }, fields, suffix) {
  const { model, method, target, versus, detection, seed, ...rest } = fields;
  const stem = image.file.name
    .split("/")
    .at(-1)
    .replace(/\.[^.]*(\.gz)?$/, "")
    .slice(0, 80);
  const asked = [target, versus].filter(Boolean).join("-not-").replaceAll("index:", "");
  const others = [...Object.values(rest), seed !== "0" && seed].filter(Boolean);
  const parts = [
    stem || "image",
    sides.length > 1 && model,
    method,
    detection == null ? asked : `detection-${detection}`,
    rest.erase && "erased",
    isTiled && "tiles",
    others.length && checksum(new TextEncoder().encode(JSON.stringify([rest, seed]))),
    suffix,
  ];
  return parts
    .filter(Boolean)
    .join(".")
    .replace(/[^\p{L}\p{N}.-]+/gu, "_");
}
