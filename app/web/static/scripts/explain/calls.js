/** Requests about one image and one model. */

import { json, request, unreachable } from "../server/api.js";

export function callsAbout(image, model, signal) {
  /** The JSON answer of a route. */
  async function post(path, fields, until = signal) {
    const answer = await json(path, { fields: withOwn(fields), signal: until });
    check(answer.sha256);
    return answer;
  }

  /** The same for a file: `{content, header}`, where `header(name)` reads one that holds JSON. */
  async function send(path, fields, until = signal) {
    const response = await open(path, fields, until);
    check(response.headers.get("Gradsight-Sha256"));
    const header = (name) => JSON.parse(response.headers.get(`Gradsight-${name}`));
    return { content: await response.blob().catch(unreachable), header };
  }

  /** The response itself, whose reader has to `check` it. */
  function open(path, fields, until) {
    return request(path, { fields: withOwn(fields), signal: until });
  }

  function withOwn(fields) {
    return { ...(!fields.images && { image: image.file }), model: model.name, ...fields };
  }

  /** Otherwise "before" and "after" could come from two models. */
  function check(sha256) {
    if (sha256 === model.sha256) return;
    throw new Error(
      `The server now has other weights under the name ${model.name}. Reload the page.`,
    );
  }

  return { post, send, open, check };
}
