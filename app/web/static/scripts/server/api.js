/** Calling the service. Paths are relative, so the page works under a proxy's prefix. */

import { pause } from "../lib/tasks.js";
import { currentKey, replaceKey } from "./key.js";

const MOST_RETRIES = 2;
const LONGEST_RETRY_SECONDS = 10;

/** A refusal in the server's own words, or with status 0 a server that did not answer. */
class Problem extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }

  /** Whether the server may be down, in which case a proxy answers for it. */
  get isOutage() {
    return [0, 502, 503, 504].includes(this.status);
  }

  get mayPass() {
    return this.status === 0 || this.status === 429 || this.status >= 500;
  }
}

/**
 * Gives a successful response. With `fields` it posts them as a form. It asks for a key where one
 * is needed, and waits out a short Retry-After. `transport` takes the place of `fetch`.
 */
export async function request(path, { fields, headers, transport = fetch, ...options } = {}) {
  const form = fields && { method: "POST", body: formOf(fields) };
  for (let retries = 0; ;) {
    const key = currentKey();
    const all = { ...headers, ...(key && { Authorization: `Bearer ${key}` }) };
    const sent = transport(path, { cache: "no-store", headers: all, ...form, ...options });
    const response = await sent.catch(unreachable);
    if (response.ok) return response;

    const problem = await problemIn(response);
    const wait = Number(response.headers.get("Retry-After") ?? Infinity);
    if (problem.status === 401) await replaceKey(key, problem.message);
    else if (wait <= LONGEST_RETRY_SECONDS && retries++ < MOST_RETRIES) await pause(wait);
    else throw problem;
    options.signal?.throwIfAborted();
  }
}

export async function json(path, options) {
  const text = await (await request(path, options)).text().catch(unreachable);
  // A seed has up to 63 bits. As a number it would be rounded to another seed, with another map.
  return JSON.parse(text.replace(/"seed":\s*(\d+)/g, '"seed":"$1"'));
}

export async function blob(path, options) {
  return (await request(path, options)).blob().catch(unreachable);
}

export async function isServerUp() {
  const response = await fetch("healthz", { cache: "no-store" }).catch(() => null);
  return Boolean(response?.ok);
}

export function unreachable(error) {
  if (error.name === "AbortError") throw error;
  throw new Problem(0, "The server did not answer. Check that it is running and can be reached.");
}

/** The fields that have a value, as `[name, value]`. A list repeats its name. */
export function entriesOf(fields) {
  return Object.entries(fields)
    .flatMap(([name, values]) => [values].flat().map((value) => [name, value]))
    .filter(([, value]) => value != null);
}

/** A value may be `{file, name}`, since making thousands of renamed Files is very slow. */
function formOf(fields) {
  const form = new FormData();
  for (const [name, value] of entriesOf(fields)) {
    if (value.file) form.append(name, value.file, value.name);
    else form.append(name, value);
  }
  return form;
}

async function problemIn(response) {
  const body = await response.json().catch(() => null);
  const fallback = `The server, or a proxy before it, answered with status ${response.status}.`;
  return new Problem(response.status, typeof body?.detail === "string" ? body.detail : fallback);
}
