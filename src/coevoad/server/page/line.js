// The Line view: rates, backlog, drift and the latest parts.

import { getJson, postJson } from "./api.js";
import { CATEGORIES, formatDecision, getCategory, readAnnotation, renderClassNames } from "./categories.js";
import { createBadge, createElement, createTableRow, createWrappingCell, formatLocalTime, formatPercent, getElement, renderDescriptionList } from "./dom.js";
import { project } from "./project.js";
import { openDetailDialog } from "./viewer.js";

const BACKLOG_LABELS = { files: "Frames to inspect", messages: "Messages to publish", reviews: "Parts to review" };
const NOT_RECORDING_MESSAGE = "This server records nothing, and its /detect keeps the model that it was started with. To run a line, start it with --project and this project's folder.";
let renderedPartsJson = "";

export async function refreshLine() {
  const id = getElement("id-search").value.trim();
  const line = await getJson(`line?id=${encodeURIComponent(id)}`);
  if (id !== getElement("id-search").value.trim()) return;
  const { source, watching, drift, verdict_counts } = line;
  const total = Object.values(verdict_counts).reduce((sum, count) => sum + count);
  const warnings = [
    ...line.warnings,
    !project.is_recording && NOT_RECORDING_MESSAGE,
    source && !watching && `Nothing is watching ${source} now.`,
    drift?.drifting.length && `Drift in ${drift.drifting.join(", ")}: check the light, the camera and the parts.`,
  ];
  getElement("line-model").textContent = `Version ${line.live_version} is live: ${line.name}, ${line.setting}.${watching ? ` Watching ${source}` : ""}`;
  getElement("line-notes").replaceChildren(
    ...line.problems.map((problem) => createElement("p", { className: "note fail" }, problem)),
    ...warnings.filter(Boolean).map((warning) => createElement("p", { className: "note" }, warning)));
  getElement("rates-title").textContent = `The last ${total} parts`;
  renderDescriptionList(getElement("line-rates"), Object.entries(verdict_counts).map(([verdict, count]) => [verdict, `${count} (${formatPercent(count / (total || 1))})`, verdict]));
  renderDescriptionList(getElement("backlog"), Object.entries(line.backlog).map(([key, count]) => [BACKLOG_LABELS[key], count]));
  renderDescriptionList(getElement("lost-frames"), Object.entries(line.lost_frames).map(([cause, count]) => [cause, count, count ? "fail" : ""]));
  renderDrift(drift);
  if (!id) renderTrend(line.parts, line.thresholds);
  renderParts(line.parts);
  renderClassNames(line.class_names);
}

function renderDrift(drift) {
  const formatChange = (name, change) => (change < 0 ? "" : "+") + (name === "score" ? `${change.toFixed(1)} deviations` : formatPercent(change));
  renderDescriptionList(getElement("drift"), Object.entries(drift?.changes ?? {}).map(([name, change]) => [name, formatChange(name, change), drift.drifting.includes(name) ? "fail" : ""]));
  getElement("drift-basis").textContent = drift ? `The last ${drift.parts} parts, against ${drift.against}.` : "Collecting a baseline: this version has seen too few parts.";
}

function renderTrend(parts, thresholds) {
  const createMarker = (tag, className, property, fraction, title = "") => {
    const marker = createElement(tag, { className, title });
    marker.style[property] = `${100 * fraction}%`;
    return marker;
  };
  const bars = parts.toReversed().map((part) => createMarker("div", part.verdict ?? "error", "height", part.score ?? 1, part.id));
  getElement("trend").replaceChildren(...bars, ...["review", "fail"].map((name) => createMarker("hr", name, "bottom", thresholds[name])));
}

function renderParts(parts) {
  if (renderedPartsJson === JSON.stringify(parts)) return; // Rendering again would clear the user's text selection.
  renderedPartsJson = JSON.stringify(parts);
  getElement("parts").replaceChildren(...parts.map((part) => {
    const defectClasses = new Set(part.regions?.filter((region) => !region.accepted).map((region) => region.defect).filter(Boolean));
    const summary = [part.error ?? [...defectClasses].join(", "), part.decision && `reviewed as ${formatDecision(part)}`].filter(Boolean).join("; ");
    const button = createElement("button", { className: "link", onclick: () => openPartDialog(part) }, part.has_picture ? "View" : "Decide");
    return createTableRow(formatLocalTime(part.time), createWrappingCell(part.id), createBadge(part.verdict ?? "error"), part.score?.toFixed(3) ?? "", createWrappingCell(summary), part.version, button);
  }));
}

// The dialog also decides the part, or corrects its decision.
function openPartDialog(part) {
  const renderDecision = () => {
    getElement("correction-status").textContent = `${part.id} ${part.decision ? `is decided as ${formatDecision(part)}` : "is not decided"}.`;
    for (const category of CATEGORIES) getElement(`correct-${category}`).ariaPressed = category === getCategory(part.decision, part.kind);
  };
  const decidePart = async (category) => {
    const annotation = readAnnotation(category, getElement("correction-defect-class"));
    if (!annotation) return;
    const { event, decision, kind } = await postJson(`review/${part.number}`, { ...annotation, expected_event: part.event });
    part = { ...part, event, decision, kind };
    getElement("correction-defect-class").value = "";
    renderDecision();
    await refreshLine();
  };
  for (const category of CATEGORIES) getElement(`correct-${category}`).onclick = (clickEvent) => clickEvent.detail > 1 || decidePart(category);
  getElement("correction-defect-class").value = "";
  renderDecision();
  return openDetailDialog({ ...part, title: part.id });
}

getElement("id-search").oninput = refreshLine;
