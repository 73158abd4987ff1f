// The before and after pictures, and the divider between them. A picture is { url, width, height }.

const getElement = (id) => document.getElementById(id);
const frame = getElement("comparison");
const split = getElement("split");

let resultUrl;

/** Shows `picture` on both sides until there is a result. Without a picture, the frame is hidden. */
export function showOriginal(picture) {
  frame.hidden = !picture;
  if (!picture) return;
  getElement("welcome").hidden = true;
  getElement("stage").style.setProperty("--aspect", picture.width / picture.height);
  getElement("before").src = getElement("after").src = picture.url;
  getElement("after-tag").hidden = true;
}

/** Takes ownership of the picture's object URL. */
export function showResult(picture, label) {
  URL.revokeObjectURL(resultUrl);
  getElement("after").src = resultUrl = picture.url;
  Object.assign(getElement("after-tag"), { textContent: label, hidden: false });
}

function moveDivider(percent) {
  split.value = percent;
  frame.style.setProperty("--split", `${Math.min(Math.max(percent, 0), 100)}%`);
}

function followPointer(event) {
  const { left, width } = frame.getBoundingClientRect();
  moveDivider((100 * (event.clientX - left)) / width);
}

// The range input serves the keyboard and screen readers. A pointer can drag from anywhere in the frame.
split.addEventListener("input", () => moveDivider(split.valueAsNumber));
frame.addEventListener("pointerdown", (event) => {
  event.preventDefault(); // or the mousedown that follows would take the focus away again
  split.focus({ preventScroll: true });
  frame.setPointerCapture(event.pointerId);
  followPointer(event);
});
frame.addEventListener("pointermove", (event) => frame.hasPointerCapture(event.pointerId) && followPointer(event));
