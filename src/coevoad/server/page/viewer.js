// A read-only image viewer with zoom and pan, which overlays the anomaly map, the ignore mask and the regions.

import { fetchObjectUrl } from "./api.js";
import { createBadge, createElement, formatPercent, getElement, isShortcut, setImageSource } from "./dom.js";

const MAX_ZOOM = 16;
const ZOOM_STEP = 1.4;

const formatRegionLabel = ({ defect, accepted }) => (accepted ? `accepted: ${defect}` : defect ?? "defect");

// Builds a viewer in `root`, and returns its `showItem` function.
export function createViewer(root) {
  root.className = "viewer";
  root.append(getElement("viewer").content.cloneNode(true));
  const findChild = (selector) => root.querySelector(selector);
  const [viewport, layers, photo, anomalyMap] = [".viewport", ".layers", ".photo", ".anomaly-map"].map(findChild);
  let transform = { zoom: 1, left: 0, top: 0 };
  let currentItem = null;

  const computeFitZoom = () => Math.min(viewport.clientWidth / photo.naturalWidth, viewport.clientHeight / photo.naturalHeight);

  function updateTransform(changes) {
    transform = { ...transform, ...changes };
    const { zoom, left, top } = transform;
    const box = { left, top, width: zoom * photo.naturalWidth, height: zoom * photo.naturalHeight };
    for (const [name, value] of Object.entries(box)) layers.style[name] = `${value}px`;
    layers.classList.toggle("pixelated", zoom > 4);
  }

  function fitImage() {
    const zoom = computeFitZoom();
    updateTransform({ zoom, left: (viewport.clientWidth - zoom * photo.naturalWidth) / 2, top: (viewport.clientHeight - zoom * photo.naturalHeight) / 2 });
  }

  // The point (x, y), in viewport pixels, stays fixed.
  function setZoom(requestedZoom, x = viewport.clientWidth / 2, y = viewport.clientHeight / 2) {
    const zoom = Math.min(Math.max(requestedZoom, Math.min(computeFitZoom(), 1)), Math.max(MAX_ZOOM, computeFitZoom()));
    const ratio = zoom / transform.zoom;
    updateTransform({ zoom, left: x - (x - transform.left) * ratio, top: y - (y - transform.top) * ratio });
  }

  // Each control is [button selector, shortcut key, action].
  const controls = [
    [".toggle-overlay", "o", () => (findChild(".toggle-overlay").ariaPressed = !layers.classList.toggle("no-overlay"))],
    [".zoom-fit", "0", fitImage],
    [".zoom-actual", "1", () => setZoom(1)],
    [".zoom-in", "+", () => setZoom(transform.zoom * ZOOM_STEP)],
    [".zoom-out", "-", () => setZoom(transform.zoom / ZOOM_STEP)],
  ];
  for (const [selector, , action] of controls) findChild(selector).onclick = action;
  document.addEventListener("keydown", (event) => {
    if (root.checkVisibility() && isShortcut(event)) controls.find(([, key]) => key === event.key.toLowerCase())?.[2]();
  });
  viewport.onwheel = (event) => {
    event.preventDefault();
    const box = viewport.getBoundingClientRect();
    setZoom(transform.zoom * ZOOM_STEP ** (-event.deltaY / 100), event.clientX - box.left, event.clientY - box.top);
  };
  viewport.onpointerdown = (downEvent) => {
    const { left, top } = transform;
    viewport.setPointerCapture(downEvent.pointerId);
    viewport.onpointermove = (moveEvent) => {
      if (!viewport.hasPointerCapture(moveEvent.pointerId)) return;
      updateTransform({ left: left + moveEvent.clientX - downEvent.clientX, top: top + moveEvent.clientY - downEvent.clientY });
    };
  };
  new ResizeObserver(() => photo.naturalWidth && fitImage()).observe(viewport);

  function renderRegions(regions, [width, height]) {
    findChild(".regions").replaceChildren(...regions.map((region, index) => {
      const [left, top, right, bottom] = region.box;
      const outline = createElement("span", { className: region.accepted ? "accepted" : "" });
      outline.style.inset = [top / height, 1 - right / width, 1 - bottom / height, left / width].map((fraction) => `${100 * fraction}%`).join(" ");
      outline.dataset.label = `${index + 1} ${formatRegionLabel(region)}`;
      return outline;
    }));
    findChild(".region-list").replaceChildren(...regions.map((region) => createElement("li", {}, formatRegionLabel(region), createElement("span", {}, `“${region.sentence}”`))));
  }

  // Resolves when the image is displayed. `item` is an inspection record, whose map is fetched by its `number`, or an
  // example, whose `anomaly_map` is a data URL.
  return async function showItem(item) {
    currentItem = item;
    layers.hidden = true;
    const [photoUrl, mapUrl] = await Promise.all([
      fetchObjectUrl(`images/${item.sha256}/full`),
      item.number && !item.error ? fetchObjectUrl(`maps/${item.number}`) : item.anomaly_map,
    ]);
    if (currentItem !== item) return;
    for (const previousUrl of [photo.src, anomalyMap.src]) URL.revokeObjectURL(previousUrl);
    photo.src = photoUrl;
    await photo.decode();
    setImageSource(anomalyMap, mapUrl);
    setImageSource(findChild(".mask"), item.maskUrl);
    findChild(".title").textContent = item.title;
    const remarks = [item.error ?? item.score?.toFixed(3), item.ignored && `${formatPercent(item.ignored)} ignored`];
    findChild(".outcome").replaceChildren(createBadge(item.verdict ?? "error"), ` ${remarks.filter(Boolean).join(", ")}`);
    renderRegions(item.regions ?? [], item.size ?? [photo.naturalWidth, photo.naturalHeight]);
    layers.hidden = false;
    fitImage();
  };
}

const showDetail = createViewer(getElement("detail-viewer"));

export function openDetailDialog(item) {
  getElement("correction").hidden = !item.number;
  getElement("detail-viewer").hidden = item.has_picture === false;
  getElement("detail").showModal();
  return getElement("detail-viewer").hidden || showDetail(item);
}
