// The Teach view. The server owns its state; this module fetches and renders it.

import { deleteResource, fetchObjectUrl, getJson, postJson } from "./api.js";
import { renderCards, setBaselineVerdicts, sortCards } from "./cards.js";
import { renderClassNames } from "./categories.js";
import { createBadge, createElement, dismissAlert, getElement, renderDescriptionList, setNote, showAlert } from "./dom.js";
import { createFields } from "./fields.js";
import { classifyScore, combineScores, createHistogram } from "./histogram.js";
import { editMask } from "./mask.js";
import { openComparison } from "./project.js";
import { registerUploadHandlers } from "./uploads.js";

const PROGRESS_POLL_MS = 150;
let state = null;
let draggedThresholds = null;
let uploadProgress = "";
let mask = { hash: undefined, url: null };
let requestQueue = Promise.resolve();
let pollTimer;

// `sendRequest` resolves to the new state. Requests are serialized, so that an old response never replaces a newer one.
function enqueueRequest(sendRequest) {
  const completion = requestQueue.then(sendRequest).then(setState);
  requestQueue = completion.catch(() => {});
  return completion;
}

export const refreshTeach = () => enqueueRequest(() => getJson("teach"));
const applyEdits = (changes) => enqueueRequest(() => postJson("teach/edits", changes));

async function setState(newState) {
  if (newState.mask?.hash !== mask.hash) mask = { hash: newState.mask?.hash, url: newState.mask && (await fetchObjectUrl("teach/mask")) };
  if (newState.error_message !== state?.error_message) {
    if (newState.error_message) showAlert(newState.error_message);
    else dismissAlert(state?.error_message);
  }
  state = newState;
  renderView();
  clearTimeout(pollTimer);
  if (state.progress) pollTimer = setTimeout(refreshTeach, PROGRESS_POLL_MS);
}

// `verdict` is that of `detect`. `unseenVerdict`, which the rates count, also considers the held-out score.
function classifyExamples() {
  const thresholds = draggedThresholds ?? state.thresholds;
  return state.examples.map((example) => {
    const placeholder = example.error ? "error" : "waiting";
    if (!example.scores) return { ...example, verdict: placeholder, unseenVerdict: placeholder };
    const [score, unseenScore] = [example.scores, example.unseen_scores].map((scores) => combineScores(scores, thresholds));
    return { ...example, score, unseenScore, verdict: classifyScore(score, thresholds), unseenVerdict: classifyScore(unseenScore, thresholds) };
  });
}

function formatStatus(changedCount) {
  if (uploadProgress) return uploadProgress;
  if (state.progress) return `${state.progress}…`;
  if (state.error_message) return `Not applied: ${state.error_message}`;
  return state.setting + (changedCount ? `; ${changedCount} changed with the last edit` : "");
}

function renderView() {
  const examples = classifyExamples();
  const changedCount = renderCards(examples, { revision: state.revision, maskUrl: mask.url, isStale: Boolean(state.progress), actions });
  const examplesByVerdict = Map.groupBy(examples, (example) => example.verdict);
  const verdicts = ["fail", "review", "pass", "error"].filter((verdict) => examplesByVerdict.has(verdict));
  getElement("counts").replaceChildren(...verdicts.map((verdict) => createBadge(verdict, `${examplesByVerdict.get(verdict).length} ${verdict}`)));
  getElement("status").textContent = formatStatus(changedCount);
  getElement("empty").hidden = examples.length > 0;
  getElement("edit-mask").disabled = !examples.length && !state.mask;
  getElement("support").textContent = state.support || "Label a few defect-free parts as good, and the others are also compared with them.";
  getElement("reset-support-option").hidden = !state.base_setting;
  getElement("reset-support-option").lastChild.textContent = `Forget what the model came with (${state.base_setting})`;
  getElement("reset-support").checked = state.afresh;
  renderClassNames(state.class_names);
  setNote(getElement("mask-note"), state.mask?.coverage);
  setNote(getElement("omitted-note"), state.omitted_count && `The ${state.omitted_count} oldest examples are kept, but neither shown nor learnt from.`);
  renderFields(state.fields);
  renderThresholds(examples);
}

function renderThresholds(examples) {
  const thresholds = draggedThresholds ?? state.thresholds;
  const formatThresholds = ({ review, fail }) => `from ${review.toFixed(3)}, fail from ${fail.toFixed(3)}`;
  const hint = state.fitted_thresholds ? `Set by hand; the model's own are review ${formatThresholds(state.fitted_thresholds)}.` : "Drag to change.";
  getElement("threshold-summary").textContent = `Review ${formatThresholds(thresholds)}. ${hint}`;
  renderHistogram(examples.map((example) => example.unseenScore).filter(Number.isFinite), thresholds);
  const createRateItem = (term, label, verdicts, className) => {
    const labeled = examples.filter((example) => example.label === label);
    const count = labeled.filter((example) => verdicts.includes(example.unseenVerdict)).length;
    return [term, `${count} of ${labeled.length} ${label}`, count ? className : ""];
  };
  renderDescriptionList(getElement("rates"), [
    createRateItem("Escapes", "bad", ["pass"], "fail"),
    createRateItem("False rejects", "good", ["fail", "error"], "fail"),
    createRateItem("In review", "good", ["review"], "review"),
  ]);
}

// Also highlights the examples whose verdicts `changes` alters.
function applyEditsAndHighlight(changes) {
  if (!state.progress) setBaselineVerdicts(classifyExamples());
  return applyEdits(changes);
}

const actions = {
  labelExample(example, annotation) {
    setBaselineVerdicts([]);
    return enqueueRequest(() => postJson(`teach/examples/${example.sha256}`, annotation));
  },
  deleteExample(example) {
    if (!confirm(`Delete the example ${example.name} and its label?`)) return;
    enqueueRequest(() => deleteResource(`examples/${example.sha256}`).then(() => getJson("teach")));
  },
};

function previewThresholds(thresholds) {
  draggedThresholds = thresholds;
  renderView();
}

async function saveThresholds() {
  const thresholds = draggedThresholds;
  if (!thresholds) return;
  try {
    await applyEdits(thresholds);
  } finally {
    if (draggedThresholds === thresholds) draggedThresholds = null; // Otherwise another drag has started.
  }
}

const { renderFields, flushFields } = createFields(applyEditsAndHighlight);
const renderHistogram = createHistogram(getElement("histogram"), previewThresholds, saveThresholds);
const waitForUploads = registerUploadHandlers((progress) => {
  uploadProgress = progress;
  return refreshTeach();
});

// The server's draft matches the page only after every upload and edit has reached it.
async function waitForChanges() {
  await waitForUploads();
  await flushFields();
  await requestQueue;
}

getElement("reset-thresholds").onclick = () => applyEdits({ review: null, fail: null });
getElement("reset-support").onchange = (event) => applyEdits({ afresh: event.target.checked });
getElement("show-maps").onchange = (event) => getElement("cards").classList.toggle("no-overlay", !event.target.checked);
getElement("sort").onclick = () => sortCards(classifyExamples());
getElement("compare").onclick = () => openComparison(null, waitForChanges());
getElement("edit-mask").onclick = async () => {
  const newMask = await editMask(state.examples.find((example) => !example.error) ?? state.examples[0], mask.url);
  if (newMask !== null) applyEditsAndHighlight({ mask: newMask });
};
getElement("download").onclick = async () => {
  await waitForChanges();
  const fileName = `${state.fields.name.replace(/[^\p{L}\p{N}]+/gu, "-")}-model.zip`;
  createElement("a", { href: await fetchObjectUrl("teach/model", "POST"), download: fileName }).click();
};
