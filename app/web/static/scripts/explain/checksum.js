/** A short code for some bytes. A page on plain HTTP has no `crypto.subtle`, so this is FNV-1a. */
export function checksum(bytes) {
  let code = 0x811c9dc5;
  for (let at = 0; at < bytes.length; at++) code = Math.imul(code ^ bytes[at], 0x01000193);
  return (code >>> 0).toString(36);
}
