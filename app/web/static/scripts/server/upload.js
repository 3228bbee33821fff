/** A transport for `request` that tells how much has been sent, which `fetch` cannot. */

export function reportingTo(onProgress) {
  return (path, { method, headers, body, signal }) =>
    new Promise((resolve, reject) => {
      const exchange = new XMLHttpRequest();
      exchange.open(method, path);
      for (const header of Object.entries(headers)) exchange.setRequestHeader(...header);
      exchange.upload.onprogress = ({ loaded, total }) => onProgress(loaded, total);
      // Without its Retry-After, since gigabytes should not be sent again unasked.
      exchange.onload = () => resolve(new Response(exchange.response, { status: exchange.status }));
      exchange.onerror = exchange.onabort = () => reject(signal.reason ?? new Error("Not sent."));
      signal.addEventListener("abort", () => exchange.abort());
      exchange.send(body);
    });
}
