// The entry point. It shows the view that the URL's fragment names, and refreshes that view periodically.

import { UNREACHABLE_MESSAGE } from "./api.js";
import { dismissAlert, getElement, showAlert } from "./dom.js";
import { refreshLine } from "./line.js";
import { loadProject } from "./project.js";
import { enterReview, refreshReview } from "./review.js";
import { refreshTeach } from "./teach.js";

const REFRESH_INTERVAL_MS = 2000;
const REFRESH_FUNCTIONS = { teach: refreshTeach, line: refreshLine, review: refreshReview };
const getViewName = () => (Object.hasOwn(REFRESH_FUNCTIONS, location.hash.slice(1)) ? location.hash.slice(1) : "teach");

function showView() {
  const viewName = getViewName();
  for (const name of Object.keys(REFRESH_FUNCTIONS)) {
    getElement(`${name}-view`).hidden = name !== viewName;
    document.querySelector(`nav [href="#${name}"]`).ariaCurrent = name === viewName ? "page" : null;
  }
  if (viewName === "review") enterReview();
  return REFRESH_FUNCTIONS[viewName]();
}

async function pollView() {
  try {
    if (!document.hidden) await REFRESH_FUNCTIONS[getViewName()]();
    dismissAlert(UNREACHABLE_MESSAGE);
  } finally {
    setTimeout(pollView, REFRESH_INTERVAL_MS);
  }
}

// Every failed request that no caller handles is shown as an alert.
window.onunhandledrejection = (event) => {
  event.preventDefault();
  showAlert(event.reason.message);
};
getElement("alert").lastChild.onclick = () => showAlert("");
window.onhashchange = showView;
setTimeout(pollView, REFRESH_INTERVAL_MS);
loadProject().then(showView);
