const { diagnosisLayer, malignancyLabel } = JSON.parse(document.getElementById("model").textContent);
const filterForm = document.querySelector(".filters");
const cards = [...document.querySelectorAll(".case")];

function computeSum(values) {
  return values.reduce((total, value) => total + value, 0);
}

// Formats a probability as a whole percentage that never implies certainty.
function formatPercent(probability) {
  if (probability >= 0.995) return ">99%";
  if (probability <= 0.005) return "<1%";
  return `${Math.round(100 * probability)}%`;
}

// Hides the cards that don't match the filter form, and the sections that have no visible card.
function applyFilters() {
  const { status, diagnosis, malignancy, uri } = Object.fromEntries(new FormData(filterForm));
  for (const card of cards) {
    card.hidden = !(
      ["", card.dataset.status].includes(status) &&
      ["", card.dataset.diagnosis].includes(diagnosis) &&
      100 * (card.dataset.malignancy ?? 0) >= malignancy &&
      card.dataset.uri.toLowerCase().includes(uri.toLowerCase())
    );
  }
  for (const section of document.querySelectorAll("section")) {
    section.hidden = !section.querySelector(".case:not([hidden])");
  }
  const visibleCount = cards.filter((card) => !card.hidden).length;
  document.getElementById("matching").textContent = `${visibleCount} of ${cards.length} on this page`;
}

// Shows the heatmap of the evidence item that contains `button`.
function showHeatmap(card, button) {
  card.querySelector(".overlay").src = button.dataset.overlay;
  card.querySelector(".heatmap-name").textContent = button.textContent;
  for (const item of card.querySelectorAll(".evidence")) item.classList.toggle("selected", item.contains(button));
}

// Applies the diagnosis layer to concept `values`. Returns the predicted class index, the class probabilities,
// and each concept's contribution to the predicted class.
function computeDiagnosis(values) {
  const contributions = diagnosisLayer.weights.map((row) => row.map((weight, index) => weight * values[index]));
  const logits = contributions.map((row, index) => computeSum(row) + diagnosisLayer.biases[index]);
  const classIndex = logits.indexOf(Math.max(...logits));
  const exponentials = logits.map((logit) => Math.exp(logit - logits[classIndex]));
  const normalizer = computeSum(exponentials);
  const probabilities = exponentials.map((exponential) => exponential / normalizer);
  return { classIndex, probabilities, contributions: contributions[classIndex] };
}

// Recomputes the bars and the corrected diagnosis of `card` from its concepts, with the user's corrections applied.
function updateDiagnosis(card) {
  const items = [...card.querySelectorAll(".evidence")].sort((a, b) => a.dataset.index - b.dataset.index);
  const values = items.map((item) => Number(item.dataset.corrected ?? item.dataset.value));
  const { classIndex, probabilities, contributions } = computeDiagnosis(values);
  const maxContribution = Math.max(...contributions.map(Math.abs)) || 1;
  items.forEach((item, index) => {
    const contribution = contributions[index];
    const correctionText = values[index] ? "set to present" : "set to absent";
    item.querySelector(".bar").style.width = `${(100 * Math.abs(contribution)) / maxContribution}%`;
    item.querySelector(".bar").classList.toggle("negative", contribution < 0);
    item.querySelector("output").textContent = `${contribution < 0 ? "" : "+"}${contribution.toFixed(2)}`;
    item.querySelector(".value").textContent = item.dataset.corrected ? correctionText : formatPercent(values[index]);
  });
  const malignancy = computeSum(probabilities.filter((_, index) => diagnosisLayer.maybe_malignant[index]));
  card.querySelector(".corrected").hidden = !items.some((item) => item.dataset.corrected);
  card.querySelector(".corrected span").textContent =
    `With your corrections: ${diagnosisLayer.titles[classIndex]} ${formatPercent(probabilities[classIndex])}` +
    (diagnosisLayer.maybe_malignant.includes(true) ? `, ${malignancyLabel} ${formatPercent(malignancy)}.` : ".");
}

function resetCorrections(card) {
  for (const checkbox of card.querySelectorAll(".evidence input")) {
    checkbox.checked = checkbox.defaultChecked;
    delete checkbox.closest(".evidence").dataset.corrected;
  }
  updateDiagnosis(card);
}

document.addEventListener("click", ({ target }) => {
  const card = target.closest(".case");
  if (target.matches("[data-overlay]")) showHeatmap(card, target);
  if (target.matches(".undo")) resetCorrections(card);
  if (target.matches(".evidence input")) {
    target.closest(".evidence").dataset.corrected = Number(target.checked);
    updateDiagnosis(card);
  }
});
filterForm.addEventListener("input", applyFilters);
filterForm.addEventListener("submit", (event) => event.preventDefault());
applyFilters();
