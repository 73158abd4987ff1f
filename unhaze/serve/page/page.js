// The page's state and event handlers. Names and messages reach the page through textContent only.

import { getJson, sendRequest, setToken } from "./api.js";
import { showOriginal, showResult } from "./comparison.js";
import { buildControls, readQuery, setModelNames } from "./options.js";
import { buildDownloadName, loadPicture, Photo, readFile } from "./photos.js";

const getElement = (id) => document.getElementById(id);
const DEBOUNCE_MS = 150;

let selectedPhoto = null;
let mediaTypes; // from the OpenAPI schema; undefined until that has loaded
let abortController = new AbortController();
let debounceTimer;
let thumbnailQueue = Promise.resolve();

function createListItem(name, readContent) {
  const item = getElement("thumbnail").content.firstElementChild.cloneNode(true);
  const [button, thumbnail] = [item.querySelector("button"), item.querySelector("img")];
  const photo = new Photo(name, readContent, ({ url }) => Object.assign(thumbnail, { src: url, hidden: false }));
  item.querySelector("span").textContent = button.title = name;
  button.addEventListener("click", () => selectPhoto(photo, button));
  // One at a time, since a thumbnail may need the server. An error is shown if the photo is selected.
  thumbnailQueue = thumbnailQueue.then(() => photo.loadOriginal()).catch(() => {});
  return item;
}

function addFiles(files) {
  const items = [...files].map((file) => createListItem(file.name, () => readFile(file)));
  getElement("photos").prepend(...items);
  items[0]?.querySelector("button").click();
}

function selectPhoto(photo, button) {
  selectedPhoto = photo;
  for (const other of getElement("photos").querySelectorAll("button")) {
    other.setAttribute("aria-pressed", other === button);
  }
  button.scrollIntoView({ block: "nearest", inline: "nearest" });
  getElement("name").textContent = photo.name;
  getElement("welcome").hidden = true;
  showOriginal(photo.original);
  refreshResult();
}

/** Aborts the refresh in progress, and withdraws what belongs to the previous result. */
function invalidateResult() {
  abortController.abort();
  abortController = new AbortController();
  clearTimeout(debounceTimer);
  getElement("failure").hidden = getElement("force").hidden = true;
  offerDownload(null);
}

async function refreshResult() {
  invalidateResult();
  const { signal } = abortController;
  try {
    if (selectedPhoto) showProgress(1);
    await Promise.all([mediaTypes ?? loadSchema(signal), loadModelNames(signal)]);
    if (selectedPhoto) await processPhoto(selectedPhoto, signal);
  } catch (error) {
    if (!signal.aborted) showError(error);
  }
  if (!signal.aborted) getElement("progress").hidden = true;
}

async function loadSchema(signal) {
  const { parameters, responses } = (await getJson("openapi.json", signal)).paths["/v1/dehaze"].post;
  buildControls(parameters);
  mediaTypes = responses[200].content;
}

/** Called before every request, because the server may have been restarted with other models. */
async function loadModelNames(signal) {
  const { models } = await getJson("v1/models", signal);
  setModelNames(models.map((model) => model.name));
}

async function processPhoto(photo, signal) {
  const body = await photo.readContent();
  if (!photo.original) await photo.loadOriginal();
  signal.throwIfAborted();
  if (getElement("before").src !== photo.original.url || getElement("comparison").hidden) showOriginal(photo.original);

  const isDepth = document.querySelector("#view :checked").value === "depth";
  const query = isDepth ? {} : { ...readQuery(), ...(photo.isForced && { force: true }) };
  const request = { query, body, signal, onUploadProgress: showProgress };
  const { blob, getHeader } = await sendRequest(isDepth ? "v1/depth" : "v1/dehaze", request);
  const picture = await loadPicture(blob, body, query, signal);
  signal.throwIfAborted();

  showResult(picture, isDepth ? "Depth: near is bright" : "After");
  const isHazeFree = query.strength > 0 && getHeader("X-Unhaze-Status") === "clear";
  getElement("force").hidden = !isHazeFree || Boolean(query.force);
  getElement("status").textContent = [
    `${picture.width} × ${picture.height} · ${Math.round(getHeader("X-Unhaze-Time-Ms"))} ms on the server`,
    ...(isHazeFree ? ["Judged to have no haze, so it is unchanged."] : []),
    ...JSON.parse(getHeader("X-Unhaze-Notes") ?? "[]"),
  ].join("\n");
  offerDownload(blob, buildDownloadName(photo.name, isDepth ? "-depth" : "-unhazed", blob.type, mediaTypes));
}

function showProgress(uploadedFraction) {
  const [bar, isUploading] = [getElement("progress"), uploadedFraction < 1];
  bar.hidden = false;
  if (isUploading) bar.value = uploadedFraction;
  else bar.removeAttribute("value");
  getElement("status").textContent = isUploading ? `Uploading, ${Math.round(100 * uploadedFraction)}%` : "Working…";
}

function offerDownload(blob, name) {
  const link = getElement("download");
  URL.revokeObjectURL(link.href);
  link.removeAttribute("href");
  link.setAttribute("aria-disabled", !blob);
  if (blob) Object.assign(link, { href: URL.createObjectURL(blob), download: name });
}

function showError(error) {
  const needsToken = error.status === 401;
  getElement("sign-in").hidden = !needsToken;
  getElement("failure").hidden = needsToken && !getElement("token").value;
  getElement("retry").hidden = needsToken;
  getElement("cause").textContent = needsToken ? "Wrong token. Try again." : error.message;
  getElement("status").textContent = "";
  getElement("welcome").hidden = false; // unless there is an original to show
  showOriginal(selectedPhoto?.original);
  getElement("failure").scrollIntoView({ block: "nearest" });
  if (needsToken) {
    getElement("token").focus();
    getElement("token").select();
  }
}

for (const id of ["choose", "add"]) getElement(id).addEventListener("click", () => getElement("files").click());
getElement("files").addEventListener("change", ({ target }) => {
  addFiles(target.files);
  target.value = ""; // or choosing the same file again would fire no event
});
document.addEventListener("paste", (event) => addFiles(event.clipboardData.files));
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dropping", type === "dragover");
    if (type === "drop") addFiles(event.dataTransfer.files);
  });
}

getElement("view").addEventListener("change", ({ target }) => {
  getElement("settings").disabled = target.value === "depth";
  refreshResult();
});
getElement("settings").addEventListener("input", () => {
  invalidateResult();
  debounceTimer = setTimeout(refreshResult, DEBOUNCE_MS);
});
getElement("force").addEventListener("click", () => {
  selectedPhoto.isForced = true;
  refreshResult();
});
getElement("retry").addEventListener("click", refreshResult);
getElement("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  setToken(getElement("token").value);
  event.target.hidden = true;
  refreshResult();
});
// A failure here is reported by the next refresh.
window.addEventListener("focus", () => loadModelNames().catch(() => {}));

refreshResult();
for (const name of await getJson("samples")) {
  const readContent = async () => (await sendRequest(`samples/${encodeURIComponent(name)}`)).blob;
  getElement("photos").append(createListItem(name, readContent));
}
