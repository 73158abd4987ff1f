// Reading photos, and turning them into pictures that a browser displays correctly.

import { sendRequest } from "./api.js";

const WEBP_FLAGS_OFFSET = 20;
const WEBP_EXIF_FLAG = 0x08;

export class Photo {
  original = null;
  #pendingOriginal;

  /** `readContent` resolves to a Blob. `onOriginalLoaded` receives the picture. */
  constructor(name, readContent, onOriginalLoaded) {
    Object.assign(this, { name, readContent, onOriginalLoaded, isForced: false });
  }

  /** Concurrent calls share one load. After a failure, the next call tries again. */
  async loadOriginal() {
    this.#pendingOriginal ??= this.readContent().then((content) => loadPicture(content, content, { strength: 0 }));
    try {
      this.original = await this.#pendingOriginal;
    } catch (error) {
      this.#pendingOriginal = undefined;
      throw error;
    }
    this.onOriginalLoaded(this.original);
  }
}

/** Copies the file into memory. Uploading a File that has moved would fail as a network error. */
export async function readFile(file) {
  const content = await file.arrayBuffer().catch(() => {
    throw new Error("This file has been moved, changed or deleted. Choose the file again.");
  });
  if (!content.byteLength) throw new Error("This file is empty. Choose another one.");
  return new Blob([content], { type: file.type });
}

/** Decodes `blob`, or else asks the server for a JPEG of `source` processed with `query`. */
export async function loadPicture(blob, source, query, signal) {
  const picture = (await isWebpWithExif(blob)) ? null : await decodePicture(blob).catch(() => null);
  if (picture) return picture;
  const response = await sendRequest("v1/dehaze", { query: { ...query, format: "jpeg" }, body: source, signal });
  return decodePicture(response.blob);
}

/** `mediaTypes` maps each type to its "x-extensions", the preferred one first. */
export function buildDownloadName(name, suffix, mediaType, mediaTypes) {
  const extension = name.match(/\.[^.]*$/)?.[0] ?? "";
  const hasExtension = (entry) => entry["x-extensions"].includes(extension.toLowerCase());
  const stem = Object.values(mediaTypes).some(hasExtension) ? name.slice(0, -extension.length) : name;
  const entry = mediaTypes[mediaType];
  return stem + suffix + (hasExtension(entry) ? extension : entry["x-extensions"][0]);
}

async function decodePicture(blob) {
  const url = URL.createObjectURL(blob);
  const image = Object.assign(new Image(), { src: url });
  try {
    await image.decode();
  } catch {
    URL.revokeObjectURL(url);
    throw new Error("This browser cannot display the photo.");
  }
  return { url, width: image.naturalWidth, height: image.naturalHeight };
}

/** Browsers ignore the EXIF orientation of a WebP. */
async function isWebpWithExif(blob) {
  const header = new Uint8Array(await blob.slice(0, WEBP_FLAGS_OFFSET + 1).arrayBuffer());
  return String.fromCharCode(...header.slice(8, 16)) === "WEBPVP8X" && Boolean(header[WEBP_FLAGS_OFFSET] & WEBP_EXIF_FLAG);
}
