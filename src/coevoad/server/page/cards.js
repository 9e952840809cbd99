// One card for each example. Cards are reordered only on request, so that none moves under the pointer.

import { fetchObjectUrl, getJson } from "./api.js";
import { CATEGORIES, getCategory } from "./categories.js";
import { createFileNameLabel, getElement, setImageSource } from "./dom.js";
import { openDetailDialog } from "./viewer.js";

const NAME_PLACEHOLDERS = { acceptable: "Name of the mark", bad: "Kind of defect" };
const cardsByHash = new Map(); // Each value is { node, example, isVisible, photoUrlPromise, revision, isNamingMark }.
let baselineVerdicts = new Map();
let context = null;

const visibilityObserver = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    const card = cardsByHash.get(target.dataset.sha256);
    if (card && (card.isVisible = isIntersecting)) loadCardImages(card);
  }
});

// A card is highlighted while its verdict differs from the one in `examples`.
export function setBaselineVerdicts(examples) {
  baselineVerdicts = new Map(examples.map((example) => [example.sha256, example.verdict]));
}

export function sortCards(examples) {
  const getSortKey = (example) => (example.error ? 2 : example.score ?? -1);
  const sorted = examples.toSorted((a, b) => getSortKey(b) - getSortKey(a));
  getElement("cards").append(...sorted.map((example) => cardsByHash.get(example.sha256).node));
}

// `newContext` is { revision, maskUrl, isStale, actions }. Returns the number of verdicts that differ from the baseline.
export function renderCards(examples, newContext) {
  const isFirstRender = context === null;
  const currentHashes = new Set(examples.map((example) => example.sha256));
  context = newContext;
  for (const [sha256, card] of cardsByHash) {
    if (currentHashes.has(sha256)) continue;
    card.node.remove();
    visibilityObserver.unobserve(card.node);
    card.photoUrlPromise?.then(URL.revokeObjectURL);
    cardsByHash.delete(sha256);
  }
  for (const example of examples) renderCard(Object.assign(cardsByHash.get(example.sha256) ?? createCard(example), { example }));
  if (isFirstRender) sortCards(examples);
  getElement("cards").classList.toggle("stale", context.isStale);
  return getElement("cards").querySelectorAll(".changed").length;
}

function createCard({ sha256, name }) {
  const card = { node: getElement("card").content.firstElementChild.cloneNode(true) };
  const findChild = (selector) => card.node.querySelector(selector);
  card.node.dataset.sha256 = sha256;
  findChild(".file").append(createFileNameLabel(name));
  registerAnnotationHandlers(card);
  findChild(".remove").onclick = () => context.actions.deleteExample(card.example);
  findChild(".open").onclick = async () =>
    openDetailDialog({ ...card.example, ...(await getJson(`teach/examples/${sha256}`)), title: name, maskUrl: context.maskUrl });
  cardsByHash.set(sha256, card);
  getElement("cards").append(card.node);
  visibilityObserver.observe(card.node);
  return card;
}

const getStoredCategory = ({ example }) => getCategory(example.label, example.defect_class);
const getDisplayedCategory = (card) => (card.isNamingMark ? "acceptable" : getStoredCategory(card));

// An acceptable mark is stored only with its name. Until that is entered, `card.isNamingMark` is true.
function registerAnnotationHandlers(card) {
  const nameInput = card.node.querySelector(".defect-class");
  const setAnnotation = (annotation) => context.actions.labelExample(card.example, annotation);

  function setNamingMark(isNamingMark) {
    card.isNamingMark = isNamingMark;
    nameInput.value = isNamingMark ? "" : card.example.defect_class ?? "";
    renderCard(card);
    if (isNamingMark) nameInput.focus();
    else nameInput.blur();
  }

  for (const category of CATEGORIES) {
    const button = card.node.querySelector(`.${category}`);
    button.onmousedown = (event) => event.preventDefault(); // Taking the focus would store a partly typed name.
    button.onclick = () => {
      const [isPressed, wasNamingMark] = [category === getDisplayedCategory(card), card.isNamingMark];
      if (category === "acceptable" && !isPressed) return setNamingMark(true);
      setNamingMark(false);
      if (wasNamingMark && (isPressed || category === getStoredCategory(card))) return;
      return setAnnotation({ label: isPressed ? null : category });
    };
  }
  nameInput.onchange = async () => {
    const name = nameInput.value.trim();
    if (card.isNamingMark ? !name : name === (card.example.defect_class ?? "")) return;
    const category = getDisplayedCategory(card);
    try {
      await setAnnotation({ label: category === "acceptable" && !name ? "good" : category, defect_class: name });
    } finally {
      if (card.isNamingMark) setNamingMark(false);
    }
  };
  nameInput.onblur = () => {
    if (card.isNamingMark && !nameInput.value.trim()) setNamingMark(false);
  };
  card.node.querySelector(".force-include").onclick = () => setAnnotation({ label: "good", force_include: true });
}

function renderCard(card) {
  const { node, example } = card;
  const findChild = (selector) => node.querySelector(selector);
  const baselineVerdict = baselineVerdicts.get(example.sha256) ?? example.verdict;
  const hasChanged = baselineVerdict !== example.verdict;
  const remarks = [
    example.error,
    hasChanged && `was ${baselineVerdict}`,
    example.unseenVerdict !== example.verdict && `held out: ${example.unseenVerdict}`,
    example.is_outlier && "left out: it looks defective",
  ];
  node.className = `${example.verdict} ${hasChanged ? "changed" : ""}`;
  findChild(".verdict").textContent = example.verdict;
  findChild(".score").textContent = example.score?.toFixed(3) ?? "";
  findChild(".remark").textContent = findChild(".remark").title = remarks.filter(Boolean).join("; ");
  const displayedCategory = getDisplayedCategory(card);
  for (const category of CATEGORIES) findChild(`.${category}`).ariaPressed = category === displayedCategory;
  findChild(".force-include").hidden = !example.is_outlier || displayedCategory !== "good";
  const nameInput = findChild(".defect-class");
  nameInput.hidden = !Object.hasOwn(NAME_PLACEHOLDERS, displayedCategory);
  if (!nameInput.hidden) {
    nameInput.placeholder = nameInput.ariaLabel = NAME_PLACEHOLDERS[displayedCategory];
    nameInput.setAttribute("list", `${displayedCategory}-names`);
  }
  if (nameInput !== document.activeElement && !card.isNamingMark) nameInput.value = example.defect_class ?? "";
  setImageSource(findChild(".mask"), context.maskUrl);
  if (card.isVisible) loadCardImages(card);
}

// It is called only for cards in the viewport, because an anomaly map costs much more to compute than a score.
async function loadCardImages(card) {
  const { sha256 } = card.example;
  card.photoUrlPromise ??= fetchObjectUrl(`images/${sha256}/small`).then((url) => (card.node.querySelector(".photo").src = url));
  if (context.isStale || card.revision === context.revision) return;
  const revision = (card.revision = context.revision);
  const { anomaly_map } = await getJson(`teach/examples/${sha256}`);
  if (card.revision === revision) setImageSource(card.node.querySelector(".anomaly-map"), anomaly_map);
}
