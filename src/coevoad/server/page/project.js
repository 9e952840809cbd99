// The dialogs for model versions, storage and the log, and for the comparison that precedes a promotion.

import { deleteResource, getJson, postJson } from "./api.js";
import { createBadge, createElement, createTableRow, createWrappingCell, formatCount, formatLocalTime, getElement } from "./dom.js";

const RATE_LABELS = { escapes: "Escapes", false_rejects: "False rejects", good_in_review: "Good in review", defective_in_review: "Bad in review", passed_now_stopped: "Passed parts stopped" };
export let project = null;
let latestComparisonId = 0;

export async function loadProject() {
  project = await getJson("project");
  const { directory, usage, active_version, rollback_version } = project;
  const formatUsage = ({ count, bytes }, noun) => `${formatCount(count, noun)} (${(bytes / 1e6).toFixed(1)} MB)`;
  for (const legend of document.querySelectorAll(".legend img")) legend.src = project.color_legend;
  getElement("project-location").textContent = `Images, labels and edits are kept in ${directory}`;
  getElement("storage").textContent = `${directory} holds ${formatUsage(usage.examples, "example")}, and ${formatUsage(usage.pictures, "picture")} of inspected parts. Past ${project.keep_gb} GB, the oldest pictures go, those of undecided reviews last. Records and examples stay.`;
  getElement("roll-back").hidden = rollback_version === null;
  getElement("roll-back").textContent = `Roll back to version ${rollback_version}`;
  getElement("versions").replaceChildren(...project.versions.map(({ version, time, name, setting }) =>
    createTableRow(version, formatLocalTime(time), createWrappingCell(`${name}, ${setting}`), version === active_version ? createBadge("pass", "live") : createElement("button", { onclick: () => openComparison(version) }, "Compare…"))));
  getElement("log").replaceChildren(...project.log.map(({ time, action, detail }) => createTableRow(formatLocalTime(time), action, createWrappingCell(detail))));
}

function createComparisonTable({ active, candidate }) {
  const createRow = (term, formatValue) => createTableRow(createElement("th", {}, term), ...[active, candidate].map((model) => createWrappingCell(formatValue(model) || "-")));
  return createElement("table", {},
    createRow("", (model) => (model === active ? `Live: version ${model.version}` : model.version ? `Version ${model.version}` : "The draft")),
    ...Object.entries(RATE_LABELS).map(([rate, term]) => createRow(term, (model) => model.rates[rate])),
    createRow("Model", (model) => `${model.name}, ${model.setting}`),
    createRow("Thresholds", ({ thresholds }) => `review ${thresholds.review.toFixed(3)}, fail ${thresholds.fail.toFixed(3)}`),
    createRow("Rules", ({ rule }) => `“${rule.normal}” against “${rule.abnormal}”`),
    createRow("Defects", ({ defect_classes }) => defect_classes.defects.join("; ")),
    createRow("Accepted", ({ defect_classes }) => defect_classes.accept.join("; ")),
    createRow("Notes", (model) => model.warnings.join(" ")));
}

// Compares the stored `version`, or the draft if it is null, with the active one, after `pendingChanges` has resolved.
export async function openComparison(version, pendingChanges = Promise.resolve()) {
  const comparisonId = ++latestComparisonId;
  getElement("promote").disabled = true;
  getElement("comparison-result").replaceChildren(createElement("p", {}, "Inspecting the labelled examples and recent passed parts with both…"));
  getElement("comparison").showModal();
  const comparison = await pendingChanges.then(() => postJson("versions/compare", { version })).catch((error) => {
    getElement("comparison").close();
    throw error;
  });
  if (comparisonId !== latestComparisonId) return;
  const changeRows = comparison.changes.map((change) => createTableRow(createWrappingCell(change.name), change.label ? `labelled ${change.label}` : "passed on the line", createBadge(change.active), "→", createBadge(change.candidate)));
  const exampleNote = comparison.example_count
    ? createElement("p", { className: "hint" }, `On ${formatCount(comparison.example_count, "labelled example")}, with 95% confidence limits. The draft judges each as if it had not learnt from it; a stored version knows the bad ones that it was taught.`)
    : createElement("p", { className: "note" }, "No example is labelled, so nothing here shows whether this model is better.");
  const { count, rejected_count } = comparison.passed_sample;
  const sampleNote = count
    ? createElement("p", { className: rejected_count ? "note" : "hint" }, `This model stops ${rejected_count} of the ${formatCount(count, "latest part")} that passed on the line.`)
    : createElement("p", { className: "note" }, "No passed part is stored, so nothing here shows how this model treats ordinary parts.");
  getElement("comparison-result").replaceChildren(exampleNote, sampleNote, createComparisonTable(comparison), createElement("h2", {}, `Verdicts that change: ${changeRows.length}`), createElement("div", { className: "scroll" }, createElement("table", {}, ...changeRows)));
  getElement("promote").disabled = comparison.candidate.model_hash === comparison.active.model_hash;
  getElement("promote").onclick = async () => {
    getElement("promote").disabled = true;
    await postJson("versions/promote", { model_hash: comparison.candidate.model_hash, expected_activation: comparison.activation }).finally(() => getElement("comparison").close());
    await openProjectDialog();
  };
}

async function openProjectDialog() {
  await loadProject();
  if (!getElement("project").open) getElement("project").showModal();
}

// Each request names the state that the user saw. The server answers with a conflict if that has changed.
const sendAndReload = (request) => request.finally(loadProject);

async function openPictureDeletion() {
  await loadProject();
  const { count, by_status, last_number } = project.usage.pictures;
  const { review: reviewCount = 0, fail: failCount = 0 } = by_status;
  getElement("picture-deletion-summary").textContent = `This deletes ${formatCount(count - reviewCount, "picture")}, ${failCount} of them of failed parts that nobody has decided. Records and examples stay.`;
  getElement("delete-reviews-option").hidden = !reviewCount;
  getElement("delete-reviews-option").lastChild.textContent = `Also delete the pictures of the parts that wait for review (${reviewCount}), which then leave the queue`;
  getElement("delete-reviews").checked = false;
  getElement("confirm-picture-deletion").onclick = () => {
    getElement("picture-deletion").close();
    return sendAndReload(deleteResource(`pictures?last_number=${last_number}${getElement("delete-reviews").checked ? `&review_count=${reviewCount}` : ""}`));
  };
  getElement("picture-deletion").showModal();
}

getElement("open-project").onclick = openProjectDialog;
getElement("delete-pictures").onclick = openPictureDeletion;
getElement("roll-back").onclick = () => {
  const { rollback_version, activation } = project;
  return confirm(`Make version ${rollback_version} live again?`) && sendAndReload(postJson("versions/roll-back", { expected_activation: activation }));
};
getElement("delete-examples").onclick = () => {
  const { count } = project.usage.examples;
  return confirm(`Delete ${count === 1 ? "the example and its label" : `all ${count} examples and their labels`}? Stored versions, decisions and the line's pictures stay.`) && sendAndReload(deleteResource(`examples?expected_count=${count}`));
};
