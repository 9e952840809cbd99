// The text fields for the part name, the rules and the class lists. A rejected value shows its error below the field.

import { createElement, getElement } from "./dom.js";

const DEBOUNCE_MS = 400;
const RULE_FIELD_IDS = ["normal", "abnormal", "defects", "accept"];
const LIST_FIELD_IDS = ["defects", "accept"];

function setFieldError(field, message) {
  field.ariaInvalid = message ? "true" : null;
  field.parentNode.querySelector(".field-error")?.remove();
  if (message) field.after(createElement("p", { className: "field-error", role: "alert" }, `Not applied: ${message}`));
  field.nextElementSibling?.scrollIntoView({ block: "nearest" });
}

const splitLines = (text) => text.split("\n").map((line) => line.trim()).filter(Boolean);

// `applyEdits` sends { fieldId: value } to the server, and rejects if the value is invalid.
export function createFields(applyEdits) {
  const dirtyIds = new Set();
  const debounceTimers = new Map();

  async function saveField(field) {
    const text = field.value;
    try {
      await applyEdits({ [field.id]: LIST_FIELD_IDS.includes(field.id) ? splitLines(text) : text });
      setFieldError(field, null);
      if (field.value === text) dirtyIds.delete(field.id);
    } catch (error) {
      setFieldError(field, error.message);
    }
  }

  for (const field of ["name", ...RULE_FIELD_IDS].map(getElement)) {
    field.oninput = () => {
      dirtyIds.add(field.id);
      clearTimeout(debounceTimers.get(field.id));
      debounceTimers.set(field.id, setTimeout(saveField, DEBOUNCE_MS, field));
    };
  }
  getElement("reset-rules").onclick = () => {
    for (const id of RULE_FIELD_IDS) {
      dirtyIds.delete(id);
      clearTimeout(debounceTimers.get(id));
      setFieldError(getElement(id), null);
    }
    applyEdits(Object.fromEntries(RULE_FIELD_IDS.map((id) => [id, null])));
  };

  // Saves all dirty fields without the debounce delay, and rejects if one is invalid.
  async function flushFields() {
    for (const id of [...dirtyIds]) {
      clearTimeout(debounceTimers.get(id));
      await saveField(getElement(id));
      if (getElement(id).ariaInvalid) throw new Error("A field was not applied: correct it first.");
    }
  }

  function renderFields(values) {
    for (const [id, value] of Object.entries(values)) {
      const field = getElement(id);
      const isBeingEdited = dirtyIds.has(id) || (field === document.activeElement && field.value);
      if (!isBeingEdited) field.value = LIST_FIELD_IDS.includes(id) ? value.join("\n") : value;
    }
  }

  return { renderFields, flushFields };
}
