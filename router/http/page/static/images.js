// The images that go with a prompt. They are pasted, dropped or uploaded, and only if the model takes images.

import { $, html } from "./dom.js";

const TYPES = ["image/jpeg", "image/png", "image/webp", "image/gif"];
const THUMBNAIL_PIXELS = 128; // the longer side, which is shown at half of this

const attached = new Map(); // each thumbnail's data URL, in the order in which they are shown
let attaching = Promise.resolve(); // files are read one after another, so that they keep their order

const takesImages = () => !$("add-image").hidden;

export function offerImages(isOffered) {
  $("add-image").hidden = !isOffered;
  if (isOffered) return;
  for (const thumbnail of attached.keys()) thumbnail.remove();
  attached.clear();
}

/** Returns the images as the parts of a chat's message. */
export async function imageParts() {
  await attaching;
  return [...attached.values()].map((url) => ({ type: "image_url", image_url: { url } }));
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

/** A canvas loads no URL, so the page's policy need not allow images from data: or blob:. */
async function drawn(file) {
  const bitmap = await createImageBitmap(file);
  const scale = THUMBNAIL_PIXELS / Math.max(bitmap.width, bitmap.height);
  const width = Math.ceil(scale * bitmap.width);
  const height = Math.ceil(scale * bitmap.height);
  const canvas = html("canvas", { width, height, role: "img", "aria-label": file.name, title: file.name });
  canvas.getContext("2d").drawImage(bitmap, 0, 0, width, height);
  bitmap.close();
  return canvas;
}

async function attach(file) {
  if (!TYPES.includes(file.type)) throw new TypeError();
  const [canvas, url] = await Promise.all([drawn(file), dataUrl(file)]);
  const remove = html("button", { type: "button", "aria-label": `Remove ${file.name}` }, "×");
  const thumbnail = html("li", {}, canvas, remove);
  remove.addEventListener("click", () => {
    attached.delete(thumbnail);
    thumbnail.remove();
    $("add-image").focus();
  });
  attached.set(thumbnail, url);
  $("images").append(thumbnail);
}

function attachAll(files) {
  $("image-trouble").textContent = "";
  for (const file of files) {
    attaching = attaching
      .then(() => attach(file))
      .catch(() => $("image-trouble").append(`${file.name} cannot be read as a JPEG, PNG, WebP or GIF. `));
  }
}

$("image-files").accept = TYPES.join();
$("add-image").addEventListener("click", () => $("image-files").click());

$("image-files").addEventListener("change", ({ target }) => {
  attachAll(target.files);
  target.value = ""; // so that the same file can be chosen again
});

document.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  if (!takesImages() || !files.length) return;
  // A word processor or a spreadsheet copies a picture of the text too, but its user means the text.
  if (types.includes("text/plain") && types.includes("text/html")) return;
  event.preventDefault();
  attachAll(files);
});

const bringsFiles = (event) => takesImages() && event.dataTransfer.types.includes("Files");

document.addEventListener("dragover", (event) => {
  if (bringsFiles(event)) event.preventDefault(); // this allows the drop
});

document.addEventListener("drop", (event) => {
  if (!bringsFiles(event)) return;
  event.preventDefault();
  attachAll(event.dataTransfer.files);
});
