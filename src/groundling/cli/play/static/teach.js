import { hasUnsavedEdits, saveEdit, setStatus, startSaving } from "./saving.js";
import { getElement, enqueueAction, callEndpoint, createElement, formatPercent } from "./shared.js";

let sceneIndex = 0,
  before = "",
  speaker = "",
  onEditorConfirmed,
  displayedPredictions = [],
  revision;

function renderBox(box) {
  const label = box.css_class === "field" ? createElement("i", {}, box.label) : box.label;
  const element = createElement("span", { className: box.css_class }, label, ...box.children.map(renderBox));
  element.classList.toggle("dark", box.is_dark);
  element.classList.toggle("changed", box.is_changed);
  element.style.background = box.color;
  return element;
}

const getQuery = () => ({ before, speaker, text: getElement("command").value });
const getKey = ({ before, speaker, text }) => JSON.stringify([before, speaker, text.trim()]);
const getOutcomeButtons = () => [...document.querySelectorAll(".outcome")];

function renderPredictions(predictions) {
  displayedPredictions = predictions;
  const hadFocus = getElement("predictions").contains(document.activeElement);
  getElement("predictions").replaceChildren(
    ...predictions.map((prediction, index) => {
      // The second click of a double click is ignored: it may hit a prediction that a closing dialog uncovered.
      const onclick = event => event.detail < 2 && addExample(getQuery(), prediction.state);
      const button = createElement(
        "button",
        { className: "outcome", onclick },
        renderBox(prediction.layout),
        createElement(
          "small",
          {},
          createElement("meter", { value: prediction.confidence }),
          createElement("b", {}, `${index + 1}. ${formatPercent(prediction.confidence)} `),
          prediction.rule,
        ),
      );
      button.classList.toggle("selected", prediction.is_selected);
      return createElement(
        "li",
        {},
        button,
        createElement(
          "div",
          { className: "controls" },
          createElement("button", { onclick: () => editOutcome(getQuery(), prediction.state) }, "Edit"),
          createElement(
            "button",
            { onclick: () => enqueueAction(() => startFromState(prediction.state)) },
            "Go on from here",
          ),
        ),
      );
    }),
  );
  if (hadFocus) getElement("command").select();
}

// After a selection, predictions keep their positions, so a repeated click or key selects the same outcome.
function preserveOrder(predictions) {
  const findMatch = (list, { state }) => list.find(other => other.state === state);
  return [
    ...displayedPredictions.map(
      displayed => findMatch(predictions, displayed) ?? { ...displayed, confidence: 0, is_selected: false },
    ),
    ...predictions.filter(
      (prediction, rank) => (prediction.is_selected || !rank) && !findMatch(displayedPredictions, prediction),
    ),
  ];
}

async function refreshPredictions() {
  const query = getQuery();
  renderPredictions(query.text.trim() ? await callEndpoint("predict_outcomes", query) : []);
}

async function refreshProgress() {
  const progress = await callEndpoint("get_progress");
  const {
    file,
    example_count: exampleCount,
    was_predicted: wasPredicted,
    recent_texts: recentTexts,
    words,
  } = progress;
  revision = progress.revision;
  setStatus(progress.is_written ? `${exampleCount} taught, saved in ${file}` : `Picks will go to ${file}`);
  getElement("accuracy-history").textContent =
    wasPredicted.map(isCorrect => (isCorrect ? "✓" : "✗")).join(" ") || "Nothing yet";
  getElement("words").replaceChildren(
    ...words.flatMap(([word, meaning]) => [
      createElement("dt", { dir: "auto" }, word),
      createElement("dd", {}, meaning),
    ]),
  );
  getElement("recent-commands").replaceChildren(
    ...recentTexts.map(text => createElement("li", { dir: "auto" }, text)),
  );
  getElement("undo").disabled = !exampleCount;
}

function addExample(query, after) {
  if (!query.text.trim()) getElement("error").textContent = "There is no command; type one.";
  else
    saveEdit({
      key: getKey(query),
      description: `“${query.text}”`,
      method: "add_example",
      values: { ...query, after },
    });
}

async function showScene(scene) {
  before = scene.state;
  renderPredictions([]);
  getElement("state").replaceChildren(renderBox(scene.layout));
  getElement("command").select();
  await refreshPredictions();
}

const startFromState = async state => showScene(await callEndpoint("render_state", { state, before: state }));

async function loadNextScene() {
  const scene = await callEndpoint("get_scene", { index: sceneIndex++ });
  speaker = scene.speaker;
  getElement("command").value = scene.text || getElement("command").value;
  await showScene(scene);
}

// Renders the draft, and returns it as the server's canonical JSON, or undefined if it is invalid.
async function previewDraft() {
  try {
    const { state, layout } = await callEndpoint("render_state", {
      state: getElement("draft").value,
      before,
    });
    getElement("preview").replaceChildren(renderBox(layout));
    return state;
  } catch (error) {
    getElement("preview").textContent = error.message;
  }
}

function openEditor(title, state, callback) {
  getElement("editor-title").textContent = title;
  getElement("draft").value = state;
  onEditorConfirmed = callback;
  getElement("editor").showModal();
  enqueueAction(previewDraft);
}

const editOutcome = (query, state) =>
  openEditor(`After “${query.text}”`, state, after => addExample(query, after));

getElement("draft").oninput = () => enqueueAction(previewDraft);
getElement("cancel").onclick = () => getElement("editor").close();
getElement("confirm").onclick = () =>
  enqueueAction(async () => {
    const state = await previewDraft();
    if (state === undefined) return;
    getElement("editor").close();
    onEditorConfirmed(state);
  });
getElement("command").oninput = () => enqueueAction(refreshPredictions);
getElement("query").onsubmit = event => {
  event.preventDefault();
  enqueueAction(() => (document.querySelector(".outcome.selected") ?? getOutcomeButtons()[0])?.focus());
};
getElement("predictions").onkeydown = event => {
  if (event.key === "Escape") getElement("command").select();
  else if (/^[1-9]$/.test(event.key) && !(event.repeat || event.ctrlKey || event.metaKey || event.altKey)) {
    getOutcomeButtons()[event.key - 1]?.click();
  }
};
getElement("custom-outcome").onclick = () => editOutcome(getQuery(), before);
getElement("edit-state").onclick = () =>
  openEditor("The state now", before, state => enqueueAction(() => startFromState(state)));
getElement("next-scene").onclick = () => enqueueAction(loadNextScene);
getElement("undo").onclick = () =>
  enqueueAction(async () => {
    if (hasUnsavedEdits()) throw new Error("A pick is not saved. Save it again or discard it first.");
    try {
      await callEndpoint("undo_example", { revision });
    } finally {
      await refreshPredictions();
      await refreshProgress();
    }
  });
// A held Enter would focus a prediction, and then select it.
addEventListener("keydown", event => {
  if (event.key === "Enter" && event.repeat && event.target !== getElement("draft")) event.preventDefault();
});

startSaving(async (values, predictions) => {
  if (getKey(values) === getKey(getQuery())) renderPredictions(preserveOrder(predictions));
  await refreshProgress();
});
enqueueAction(loadNextScene);
enqueueAction(refreshProgress);
