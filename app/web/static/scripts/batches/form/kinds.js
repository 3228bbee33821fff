/** Sorting chosen files into images, sidecars, archives and others, by the server's patterns. */

const ARCHIVE = /\.(zip|tar|tgz|tar\.gz)$/i;

/** Gives each `{file, name}` its `kind`, and sorts them by name. */
export function withKinds(files, rules) {
  const kindOf = sorterFrom(rules);
  const sorted = files.toSorted((a, b) => (a.name < b.name ? -1 : 1));
  return Promise.all(sorted.map(async (each) => ({ ...each, kind: await kindOf(each) })));
}

function sorterFrom(rules) {
  const [junk, image, sidecar] = [rules.junk, rules.image, rules.sidecar].map(
    (pattern) => new RegExp(pattern, "i"),
  );
  const signature = new RegExp(`^(?:${rules.signature})`, "s");

  return async ({ file, name }) => {
    if (junk.test(name)) return "other";
    if (image.test(name)) return "image";
    if (sidecar.test(name)) return "sidecar";
    if (ARCHIVE.test(name)) return "archive";
    if (!/[./]/.test(name)) return "image"; // It was picked by hand, and has no suffix to deny it.
    const head = new Uint8Array(await file.slice(0, rules.head_bytes).arrayBuffer());
    return signature.test(String.fromCharCode(...head)) ? "image" : "other";
  };
}
