// The editor of the ignore mask. It starts from the current mask, and changes nothing until Apply is pressed.

import { fetchObjectUrl } from "./api.js";
import { createElement, getElement, setImageSource, waitForClose } from "./dom.js";

const MAX_CANVAS_SIZE = 2048;
const [photo, canvas] = getElement("mask-viewport").children;
const context = canvas.getContext("2d");
let initialMask = null;
let operations = []; // The undo history: a stroke object, or null for Clear.

function renderMask() {
  context.reset();
  const lastClearIndex = operations.lastIndexOf(null);
  if (initialMask && lastClearIndex < 0) context.drawImage(initialMask, 0, 0);
  for (const { points, width, isEraser } of operations.slice(lastClearIndex + 1)) {
    Object.assign(context, { strokeStyle: "#f0f", lineCap: "round", lineJoin: "round", lineWidth: width, globalCompositeOperation: isEraser ? "destination-out" : "source-over" });
    context.beginPath();
    context.moveTo(...points[0]);
    for (const point of points) context.lineTo(...point);
    context.stroke();
  }
  getElement("undo-stroke").disabled = !operations.length;
}

function extendStroke(event) {
  const box = canvas.getBoundingClientRect();
  operations.at(-1).points.push([((event.clientX - box.left) / box.width) * canvas.width, ((event.clientY - box.top) / box.height) * canvas.height]);
  renderMask();
}

function fitCanvas() {
  const { clientWidth, clientHeight } = getElement("mask-viewport");
  const scale = Math.min(clientWidth / canvas.width, clientHeight / canvas.height);
  for (const layer of [photo, canvas]) Object.assign(layer.style, { width: `${scale * canvas.width}px`, height: `${scale * canvas.height}px` });
}

// Resolves to the new mask as a base64-encoded PNG, to "" for no mask, or to null if the mask is unchanged.
export async function editMask(example, maskUrl) {
  setImageSource(photo, example && (await fetchObjectUrl(`images/${example.sha256}/full`)));
  initialMask = maskUrl && createElement("img", { src: maskUrl });
  await Promise.all([example && photo.decode(), initialMask?.decode()]);
  const { naturalWidth, naturalHeight } = initialMask || photo;
  const scale = initialMask ? 1 : Math.min(1, MAX_CANVAS_SIZE / Math.max(naturalWidth, naturalHeight));
  Object.assign(canvas, { width: Math.round(scale * naturalWidth), height: Math.round(scale * naturalHeight) });
  operations = [];
  renderMask();
  getElement("mask-editor").returnValue = "";
  getElement("mask-editor").showModal();
  fitCanvas();
  await waitForClose(getElement("mask-editor"));
  URL.revokeObjectURL(photo.src);
  if (getElement("mask-editor").returnValue !== "apply" || !operations.length) return null;
  const isBlank = context.getImageData(0, 0, canvas.width, canvas.height).data.every((value) => value === 0);
  return isBlank ? "" : canvas.toDataURL("image/png").split(",")[1];
}

canvas.onpointerdown = (event) => {
  canvas.setPointerCapture(event.pointerId);
  operations.push({ points: [], width: (getElement("brush").value / 100) * Math.max(canvas.width, canvas.height), isEraser: getElement("erase").checked });
  extendStroke(event);
};
canvas.onpointermove = (event) => canvas.hasPointerCapture(event.pointerId) && extendStroke(event);
getElement("undo-stroke").onclick = () => (operations.pop(), renderMask());
getElement("clear-mask").onclick = () => (operations.push(null), renderMask());
new ResizeObserver(fitCanvas).observe(getElement("mask-viewport"));
