// The categories that a user assigns to a part. The server stores "acceptable" as the label "good" with a class name.

import { createElement, dismissAlert, getElement, showAlert } from "./dom.js";

export const CATEGORIES = ["good", "acceptable", "bad"];
const MISSING_NAME_MESSAGE = "An acceptable mark needs a name, such as “ink”. Type or select one in the text field.";
let classNames = { acceptable: [], bad: [] };

export const getCategory = (label, className) => (label === "good" && className ? "acceptable" : label);
export const formatDecision = ({ decision, kind }) => getCategory(decision, kind) + (kind ? ` (${kind})` : "");
export const isMarkName = (name) => classNames.acceptable.includes(name) && !classNames.bad.includes(name);
export const dismissMissingNameAlert = () => dismissAlert(MISSING_NAME_MESSAGE);

// Fills the suggestion lists of the text fields with the names in use.
export function renderClassNames(newClassNames) {
  if (JSON.stringify(newClassNames) === JSON.stringify(classNames)) return; // Rendering again would close an open list.
  classNames = newClassNames;
  const createOptions = (category) => classNames[category].map((value) => createElement("option", { value, label: category }));
  for (const category of ["acceptable", "bad"]) getElement(`${category}-names`).replaceChildren(...createOptions(category));
  getElement("class-names").replaceChildren(...createOptions("acceptable"), ...createOptions("bad"));
}

// Returns the request fields for `category`, without a name if it is "good". If "acceptable" has no name in
// `nameInput`, it shows an alert, focuses the input and returns null.
export function readAnnotation(category, nameInput) {
  const name = nameInput.value.trim();
  if (category === "acceptable" && !name) {
    showAlert(MISSING_NAME_MESSAGE);
    nameInput.focus();
    return null;
  }
  dismissMissingNameAlert();
  return { label: category, defect_class: category === "good" ? null : name };
}
