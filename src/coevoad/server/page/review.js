// The review queues. A decision counts only for the part that is on the screen.

import { ConflictError, getJson, postJson } from "./api.js";
import { CATEGORIES, dismissMissingNameAlert, isMarkName, readAnnotation, renderClassNames } from "./categories.js";
import { formatCount, formatLocalTime, getElement, isShortcut, showAlert } from "./dom.js";
import { createViewer } from "./viewer.js";

// A new part takes no decision for this long, so that the second click of a double click can't decide it unseen.
const MIN_DISPLAY_MS = 500;
const showPart = createViewer(getElement("review-viewer"));
const [queueSelect, nameInput] = ["queue", "review-defect-class"].map(getElement);
const QUEUE_START = { cursor: 0 };
const undoStack = []; // Each item has the decision's `event`, the inspection's `number` and the `queue` that showed it.
let currentPart = null;
let position = QUEUE_START; // The query parameters `cursor` and `include_cursor`.
let isNamingMark = false; // Acceptable was pressed without a name, so Enter in the text field repeats it.
let isBusy = false;
let canDecide = false;
let displayTimer;

function updateControls() {
  for (const category of CATEGORIES) getElement(`decide-${category}`).disabled = isBusy || !canDecide;
  getElement("skip").disabled = isBusy || !currentPart;
  getElement("undo").disabled = isBusy || !undoStack.length;
  getElement("review-view").ariaBusy = isBusy || Boolean(currentPart && !canDecide);
}

// Keys that are pressed meanwhile are dropped, not queued: they would decide parts unseen.
async function runExclusively(action) {
  if (isBusy) return;
  isBusy = true;
  updateControls();
  try {
    await action();
  } finally {
    isBusy = false;
    updateControls();
  }
}

function clearPart() {
  clearTimeout(displayTimer);
  currentPart = null;
  canDecide = false;
  isNamingMark = false;
  nameInput.value = "";
  dismissMissingNameAlert();
}

function formatQueueStatus(queue, count) {
  if (queue === "passed") return count ? `${formatCount(count, "passed part")} to label. Each decision becomes an example.` : "The live version has no stored passed part to label.";
  return count ? `${count} waiting. Each decision becomes an example.` : "No part is waiting.";
}

async function showNextPart() {
  clearPart();
  const queue = queueSelect.value;
  const { pending_count, parts, class_names } = await getJson(`review?${new URLSearchParams({ queue, ...position })}`);
  if (queue !== queueSelect.value) return showNextPart();
  renderClassNames(class_names);
  if (pending_count && !parts.length) {
    position = QUEUE_START; // Only skipped parts are left.
    return showNextPart();
  }
  getElement("review-viewer").hidden = !pending_count;
  getElement("queue-status").textContent = formatQueueStatus(queue, pending_count);
  if (!pending_count) return;
  currentPart = parts[0]; // If its picture fails to load, it can still be skipped.
  await showPart({ ...currentPart, title: `${currentPart.id}, ${formatLocalTime(currentPart.time)}` });
  if (!currentPart) return showNextPart(); // Another queue was selected while the picture was loading.
  displayTimer = setTimeout(() => {
    canDecide = true;
    updateControls();
  }, MIN_DISPLAY_MS);
}

async function decidePart(category) {
  const annotation = readAnnotation(category, nameInput);
  isNamingMark = !annotation;
  if (!annotation) return;
  const [{ id, number, event: expected_event }, queue] = [currentPart, queueSelect.value];
  try {
    const { event, is_example } = await postJson(`review/${number}`, { ...annotation, expected_event });
    undoStack.push({ event, number, queue });
    if (!is_example) showAlert(`The decision on ${id} is recorded, but it is not an example: its picture was deleted meanwhile.`);
  } catch (error) {
    if (error instanceof ConflictError) await showNextPart();
    throw error;
  }
  await showNextPart();
}

// The decision leaves the stack only after the server has responded, so a retry names the same one.
async function undoDecision() {
  const { event, number, queue } = undoStack.at(-1);
  try {
    await postJson(`decisions/${event}/undo`);
  } catch (error) {
    if (error instanceof ConflictError) undoStack.pop();
    throw error;
  }
  undoStack.pop();
  queueSelect.value = queue;
  position = { cursor: number, include_cursor: true };
  await showNextPart();
}

function skipPart() {
  position = { cursor: currentPart.number };
  return showNextPart();
}

export function enterReview() {
  clearPart();
  position = QUEUE_START;
  updateControls();
}

export const refreshReview = () => currentPart || runExclusively(showNextPart);

const CONTROLS = [
  ["decide-good", "g", () => decidePart("good")],
  ["decide-acceptable", "a", () => decidePart("acceptable")],
  ["decide-bad", "b", () => decidePart("bad")],
  ["skip", "s", skipPart],
  ["undo", "u", undoDecision],
];
for (const [id, , action] of CONTROLS) getElement(id).onclick = () => runExclusively(action);
document.addEventListener("keydown", (event) => {
  if (getElement("review-view").hidden || document.querySelector("dialog[open]") || event.repeat) return;
  if (event.target === nameInput && event.key === "Enter") {
    event.target.blur();
    getElement(isNamingMark || isMarkName(nameInput.value.trim()) ? "decide-acceptable" : "decide-bad").click();
  } else if (isShortcut(event)) {
    const [id] = CONTROLS.find(([, key]) => key === event.key.toLowerCase()) ?? [];
    if (!id) return;
    event.preventDefault(); // The action may focus the text field, which would then receive the key's character.
    getElement(id).click(); // A disabled button ignores it.
  }
});
queueSelect.onchange = () => (enterReview(), refreshReview());
