// DOM and formatting helpers. User-supplied strings are inserted only as text nodes, never as HTML.

const FILE_NAME_SUFFIX_LENGTH = 16;

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export const createBadge = (verdict, text = verdict) => createElement("span", { className: `verdict ${verdict}` }, text);
export const formatLocalTime = (time) => new Date(time).toLocaleString();
export const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const formatPercent = (fraction) => `${(100 * fraction).toFixed(1)}%`;
export const waitForClose = (dialog) => new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));

const isTyping = (event) => event.target.matches("textarea, input:not([type=checkbox], [type=range])");
export const isShortcut = (event) => !(isTyping(event) || event.ctrlKey || event.metaKey || event.altKey);

export function createTableRow(...cells) {
  return createElement("tr", {}, ...cells.map((cell) => (cell instanceof HTMLTableCellElement ? cell : createElement("td", {}, cell))));
}

export const createWrappingCell = (text) => createElement("td", { className: "wrapping" }, text);

// Each item is [term, value, className]. The optional className is a verdict, which sets the value's color.
export function renderDescriptionList(list, items) {
  list.replaceChildren(...items.flatMap(([term, value, className = ""]) => [createElement("dt", {}, term), createElement("dd", { className }, value)]));
}

// A long name is truncated in the middle, because serial numbers are at its end.
export function createFileNameLabel(name) {
  const characters = [...name];
  const segments = [characters.slice(0, -FILE_NAME_SUFFIX_LENGTH), characters.slice(-FILE_NAME_SUFFIX_LENGTH)];
  return createElement("span", { className: "name", title: name }, ...segments.map((segment) => createElement("span", {}, segment.join(""))));
}

export function setImageSource(image, url) {
  if (url) image.src = url;
  else image.removeAttribute("src");
}

export function setNote(note, text) {
  note.textContent = text ?? "";
  note.hidden = !text;
}

// An empty `message` hides the alert. The popover is reopened, so that it is above any open dialog in the top layer.
export function showAlert(message) {
  const alert = getElement("alert");
  alert.hidePopover();
  alert.firstChild.textContent = message;
  if (message) alert.showPopover();
}

// Hides the alert only if it shows `message`.
export function dismissAlert(message) {
  if (getElement("alert").firstChild.textContent === message) showAlert("");
}
