// A histogram of scores, with a slider handle for each threshold.

const BIN_COUNT = 32;
const KEY_STEPS = { ArrowLeft: -0.01, ArrowDown: -0.01, ArrowRight: 0.01, ArrowUp: 0.01 };

// Mirrors Thresholds.combine_scores: an accepted phrase can lower a score to the review threshold, but not below it.
export function combineScores({ raw, discounted }, { review }) {
  return Math.max(discounted, Math.min(raw, review));
}

export function classifyScore(score, { review, fail }) {
  return score < review ? "pass" : score < fail ? "review" : "fail";
}

// Returns the render function. `onMove` receives the new thresholds during a drag, and `onRelease` is called after it.
export function createHistogram(root, onMove, onRelease) {
  const bars = Array.from({ length: BIN_COUNT }, () => root.querySelector(".bars").appendChild(document.createElement("div")));
  const handles = { review: root.querySelector("#review-handle"), fail: root.querySelector("#fail-handle") };
  let currentThresholds = { review: 0.5, fail: 0.5 };

  function moveHandle(name, position) {
    const value = Math.min(Math.max(position, 0), 1);
    // The other threshold is moved too if necessary, so that review <= fail.
    onMove(name === "review"
      ? { review: value, fail: Math.max(value, currentThresholds.fail) }
      : { review: Math.min(value, currentThresholds.review), fail: value });
  }

  for (const [name, handle] of Object.entries(handles)) {
    handle.onpointerdown = (event) => handle.setPointerCapture(event.pointerId);
    handle.onpointermove = (event) => {
      if (!handle.hasPointerCapture(event.pointerId)) return;
      const box = root.getBoundingClientRect();
      moveHandle(name, (event.clientX - box.left) / box.width);
    };
    handle.onpointerup = onRelease;
    handle.onkeydown = (event) => {
      if (!(event.key in KEY_STEPS)) return;
      event.preventDefault();
      moveHandle(name, currentThresholds[name] + KEY_STEPS[event.key]);
      onRelease();
    };
  }

  return function renderHistogram(scores, thresholds) {
    currentThresholds = thresholds;
    const counts = new Array(BIN_COUNT).fill(0);
    for (const score of scores) counts[Math.min(Math.floor(score * BIN_COUNT), BIN_COUNT - 1)] += 1;
    bars.forEach((bar, index) => {
      bar.style.height = `${(100 * counts[index]) / Math.max(1, ...counts)}%`;
      bar.className = classifyScore((index + 0.5) / BIN_COUNT, thresholds);
    });
    for (const [name, handle] of Object.entries(handles)) {
      handle.style.left = `${100 * thresholds[name]}%`;
      handle.setAttribute("aria-valuenow", thresholds[name].toFixed(3));
    }
  };
}
