/** Reading files and pictures. */

/** Unlike a blob's address, a `data:` URL needs no releasing. */
export function toDataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

export function bytesIn(dataUrl) {
  const text = atob(dataUrl.slice(dataUrl.lastIndexOf(",") + 1));
  return Uint8Array.from(text, (letter) => letter.charCodeAt(0));
}

/** An `<img>` whose size is known. */
export function loadedImage(src) {
  return new Promise((resolve, reject) => {
    const picture = new Image();
    picture.onload = () => resolve(picture);
    picture.onerror = () => reject(new Error("The browser could not show the server’s picture."));
    picture.src = src;
  });
}
