// Files that go with a message: reading them, showing them, and their part of a request.

import { element } from "./dom.js";
import { icon } from "./icons.js";

const LARGEST = 20 * 2 ** 20;
// Each request holds all of a conversation's images, so large ones are sent as a smaller JPEG.
const [IMAGE_BYTES, IMAGE_SIDE] = [2 * 2 ** 20, 2560];
const SERVED_IMAGES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const BINARY = /^%PDF-|[\0-\x06\x0e-\x19]/;

/** A File as an attachment. Throws an error that names it if it cannot be one. */
export async function readAttachment(file) {
  const { name } = file;
  if (file.size > LARGEST) throw new Error(`${name} is larger than ${LARGEST / 2 ** 20} MiB.`);
  const bytes = await file.arrayBuffer().catch(() => {
    throw new Error(`${name} cannot be read. Is it a folder?`);
  });
  const picture = await createImageBitmap(file).catch(() => null);
  if (picture) {
    const isFit = SERVED_IMAGES.includes(file.type) && file.size <= IMAGE_BYTES;
    return { name, url: await dataUrl(isFit ? file : await asJpeg(picture)) };
  }
  const text = decode(new Uint8Array(bytes));
  if (BINARY.test(text)) throw new Error(`${name} is neither text nor an image that can be read.`);
  return { name, text: text.replace(/\r\n?/g, "\n") };
}

/** UTF-8, or what Windows programs save. */
export function decode(bytes) {
  const utf16 = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.slice(0, 2)];
  try {
    return new TextDecoder(utf16 ?? "utf-8", { fatal: true }).decode(bytes);
  } catch {
    return new TextDecoder("windows-1252").decode(bytes);
  }
}

function asJpeg(picture) {
  const scale = Math.min(IMAGE_SIDE / Math.max(picture.width, picture.height), 1);
  const size = [picture.width, picture.height].map((side) => Math.ceil(side * scale));
  const canvas = new OffscreenCanvas(...size);
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, ...size); // JPEG has no transparency
  pen.drawImage(picture, 0, 0, ...size);
  return canvas.convertToBlob({ type: "image/jpeg", quality: 0.9 });
}

function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

export function attachmentView({ name, url }) {
  if (url) return element("img", { src: url, alt: name, title: name });
  const label = element("span", {}, [name]);
  return element("span", { className: "file", title: name }, [icon("file"), label]);
}

/** A message's text, after that of its files. */
export function fullText({ content, attachments = [] }) {
  const files = attachments.filter(({ url }) => !url).map(({ name, text }) => {
    let fence = "```";
    while (text.includes(fence)) fence += fence;
    return `${name}:\n${fence}\n${text.replace(/\n$/, "")}\n${fence}`;
  });
  return [...files, content].filter(Boolean).join("\n\n");
}

/** A message's `content` in a chat request. */
export function requestContent(message) {
  const text = fullText(message);
  const images = (message.attachments ?? []).filter(({ url }) => url);
  if (!images.length) return text;
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return text ? [...parts, { type: "text", text }] : parts;
}
