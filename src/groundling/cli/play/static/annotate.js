import { isUnsaved, saveEdit, setStatus, startSaving } from "./saving.js";
import { getElement, enqueueAction, callEndpoint, createElement, formatPercent } from "./shared.js";

const POLL_MS = 250;
const UNNAMED = "";
const hues = new Map();
const unsavedEpisodes = new Map(); // by name, so that opening another episode loses no edit
// `spans` holds the open episode's displayed spans. Retraining never modifies it during editing.
let episode,
  spans = [],
  undoStack = [],
  pageIndex = 0,
  overview,
  pollTimer;
let selectedIndex = 0; // the index of the span under the playhead; only `seekToStep` sets it
let isNameEdited = false;
let isSeekPending = false,
  syncedTime; // distinguish a programmatic seek from playback

const parseSpan = ([start, end, text, confidence, source]) => ({ start, end, text, confidence, source });
const getStepCount = list => list.at(-1).end;
const getCursorStep = () => getElement("cursor").valueAsNumber;
const getLabel = span => (span.source === "placeholder" ? UNNAMED : span.text);
const toTuple = span => [span.start, span.end, span.text];
// The only way in which a span becomes the user's. A placeholder keeps its bounds, and loses its text.
const toUserSpan = span => ({ ...span, text: getLabel(span), source: "user" });

function describeSpan(span, isSaved) {
  if (!isSaved) return "not saved";
  if (!getLabel(span)) return "no name yet";
  return span.source === "user" ? "yours" : formatPercent(span.confidence);
}

function styleSpanElement(element, span, stepCount, isSaved = true) {
  if (!hues.has(span.text)) hues.set(span.text, hues.size * 137.5);
  const hue = hues.get(span.text);
  element.className = "span";
  element.classList.toggle("user", isSaved && span.source === "user" && span.text !== UNNAMED);
  element.classList.toggle("unsaved", !isSaved);
  element.classList.toggle("unnamed", !getLabel(span));
  element.title = `${span.text || "unnamed"}: steps ${span.start} to ${span.end}, ${describeSpan(span, isSaved)}`;
  Object.assign(element.style, {
    left: `${(100 * span.start) / stepCount}%`,
    width: `${(100 * (span.end - span.start)) / stepCount}%`,
    background: span.text ? `hsl(${hue} 65% ${hue % 1100 < 550 ? 84 : 76}%)` : "#e4e7eb",
  });
  return element;
}

// Updates the existing elements instead of replacing them, so that focus and dragging are preserved.
function updateTimeline() {
  const elements = getElement("timeline").children;
  const savedKeys = new Set(episode.user_spans.map(String));
  spans.forEach((span, index) => {
    const isSaved = span.source !== "user" || savedKeys.has(String(toTuple(span)));
    const element = styleSpanElement(elements[2 * index], span, getStepCount(spans), isSaved);
    if (element.textContent !== (span.text || "unnamed")) element.textContent = span.text || "unnamed";
    element.ariaCurrent = index === selectedIndex;
    if (!index) return;
    const [ariaValueMin, ariaValueMax] = [spans[index - 1].start + 1, span.end - 1];
    Object.assign(elements[2 * index - 1], { ariaValueNow: span.start, ariaValueMin, ariaValueMax });
    elements[2 * index - 1].style.left = `${(100 * span.start) / getStepCount(spans)}%`;
  });
  getElement("undo").disabled = !undoStack.length;
  getElement("merge").disabled = selectedIndex === spans.length - 1;
}

function seekToStep(step, withVideo = true) {
  commitName();
  getElement("cursor").value = step;
  selectedIndex = spans.findIndex(span => getCursorStep() < span.end);
  showName();
  updateTimeline();
  const index = getCursorStep();
  const seconds = episode.boundary_times?.[index];
  getElement("playhead").setAttribute("d", `M${(1000 * index) / getStepCount(spans)} 0v100`);
  const parts = [`Step ${index}`, ...(seconds === undefined ? [] : [`${seconds.toFixed(2)} s`])];
  getElement("position").textContent = [...parts, ...episode.symbols.map(texts => texts[index])].join(" · ");
  if (withVideo && episode.video) {
    isSeekPending = true;
    getElement("video").currentTime = getBoundaryTimes()[index] + 0.001 + episode.video.offset;
  }
}

// With no frame rate, the steps are spread evenly over the video.
const getBoundaryTimes = () =>
  episode.boundary_times ??
  Array.from(
    { length: getStepCount(spans) + 1 },
    (_, index) => (index / getStepCount(spans)) * (getElement("video").duration || 0),
  );

function showName() {
  if (getElement("name").value === getLabel(spans[selectedIndex])) return;
  getElement("name").value = getLabel(spans[selectedIndex]);
  if (document.activeElement === getElement("name")) getElement("name").select();
}

function saveSpans() {
  const userSpans = spans.filter(span => span.source === "user").map(toTuple),
    { name } = episode;
  unsavedEpisodes.set(name, { episode, spans, undoStack });
  const values = { name, spans: userSpans, expected: [episode.user_spans, ...episode.unconfirmed] };
  episode.unconfirmed.push(userSpans);
  saveEdit({ key: name, description: `episode ${name}`, method: "replace_spans", values });
}

async function confirmSave({ name, spans: userSpans }) {
  const saved = unsavedEpisodes.get(name)?.episode;
  if (saved) {
    saved.user_spans = userSpans;
    saved.unconfirmed.splice(0, saved.unconfirmed.indexOf(userSpans) + 1);
    if (!isUnsaved(name)) unsavedEpisodes.delete(name);
    updateTimeline();
  }
  await refreshOverview();
}

const pushUndoState = () => undoStack.push(structuredClone(spans));

function replaceSpans(index, count, ...replacements) {
  pushUndoState();
  spans.splice(index, count, ...replacements);
  if (count !== replacements.length) buildTimeline();
  seekToStep(getCursorStep(), false);
  saveSpans();
}

function applyName() {
  const text = getElement("name").value.trim();
  isNameEdited = false;
  if (text) replaceSpans(selectedIndex, 1, { ...spans[selectedIndex], text, source: "user" });
  else showName();
}

// A typed name is applied before the playhead or the spans change, and when the focus leaves it.
function commitName() {
  if (isNameEdited) applyName();
}

function moveBoundary(index, step) {
  const [left, right] = ([spans[index - 1], spans[index]] = [spans[index - 1], spans[index]].map(toUserSpan));
  left.end = right.start = Math.max(left.start + 1, Math.min(Math.round(step), right.end - 1));
  seekToStep(right.start);
}

function createBoundaryHandle(index) {
  const handle = createElement("div", {
    className: "boundary",
    role: "slider",
    tabIndex: 0,
    ariaLabel: `Boundary ${index}`,
  });
  let isDragged = false;
  handle.onpointerdown = event => handle.setPointerCapture(event.pointerId);
  handle.onpointermove = event => {
    if (!handle.hasPointerCapture(event.pointerId)) return;
    if (!isDragged) pushUndoState();
    isDragged = true;
    const { left, width } = getElement("timeline").getBoundingClientRect();
    moveBoundary(index, ((event.clientX - left) / width) * getStepCount(spans));
  };
  handle.onlostpointercapture = () => {
    if (isDragged) saveSpans();
    isDragged = false;
  };
  handle.onkeydown = event => {
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!direction) return;
    event.preventDefault();
    pushUndoState();
    moveBoundary(index, spans[index].start + direction * (event.shiftKey ? 10 : 1));
    saveSpans();
  };
  return handle;
}

function buildTimeline() {
  getElement("timeline").replaceChildren(
    ...spans.flatMap((_, index) => {
      const onclick = () => {
        seekToStep(spans[index].start);
        getElement("name").select();
      };
      return [
        ...(index ? [createBoundaryHandle(index)] : []),
        createElement("button", { dir: "auto", onclick }),
      ];
    }),
  );
}

async function openEpisode(episodeIndex) {
  const loaded = {
    index: episodeIndex,
    unconfirmed: [],
    ...(await callEndpoint("get_episode", { index: episodeIndex })),
  };
  commitName();
  ({ episode, spans, undoStack } = unsavedEpisodes.get(loaded.name) ?? {
    episode: loaded,
    spans: loaded.spans.map(parseSpan),
    undoStack: [],
  });
  getElement("title").textContent = `Episode ${episode.name}${episode.goal && `: ${episode.goal}`}`;
  const toSvgPath = values =>
    `M${values.map((y, index) => `${(1000 * index) / (values.length - 1)} ${97 - 94 * y}`).join("L")}`;
  getElement("lines").setAttribute("d", episode.signals.map(toSvgPath).join(""));
  getElement("cursor").max = getStepCount(spans) - 1;
  getElement("video").hidden = !episode.video;
  if (episode.video) getElement("video").src = `video/${episodeIndex}`;
  buildTimeline();
  seekToStep(0);
  await refreshOverview();
  scrollTo(0, 0);
}

// Buttons are reused, because replacing one between `pointerdown` and `pointerup` would lose the click.
function showEpisodes() {
  const list = getElement("episodes");
  while (list.children.length > overview.episodes.length) list.lastChild.remove();
  overview.episodes.forEach(({ index: episodeIndex, name, spans, is_changed: isChanged }, index) => {
    if (index === list.children.length) {
      list.append(
        createElement(
          "li",
          {},
          createElement(
            "button",
            {},
            createElement("span"),
            createElement("span", { className: "mini-timeline" }),
            createElement("i"),
          ),
        ),
      );
    }
    const button = list.children[index].firstChild,
      [title, miniTimeline, note] = button.children;
    const ariaCurrent = episodeIndex === episode?.index,
      parsedSpans = spans.map(parseSpan);
    Object.assign(button, {
      id: `episode-${episodeIndex}`,
      ariaCurrent,
      onclick: () => enqueueAction(() => openEpisode(episodeIndex)),
    });
    title.textContent = name;
    note.textContent = isChanged && !ariaCurrent ? "updated" : "";
    while (miniTimeline.children.length > parsedSpans.length) miniTimeline.lastChild.remove();
    parsedSpans.forEach((span, position) =>
      styleSpanElement(
        miniTimeline.children[position] ?? miniTimeline.appendChild(createElement("span")),
        span,
        getStepCount(parsedSpans),
      ),
    );
  });
}

const getSuggestion = () => overview.suggestions.find(([episodeIndex]) => episodeIndex !== episode?.index);

async function refreshOverview() {
  overview = await callEndpoint("get_overview", { page_index: pageIndex });
  const {
    file,
    revision,
    is_training: isTraining,
    changed_count: changedCount,
    page_count: pageCount,
  } = overview;
  const trainingStatus = isTraining ? "Learning…" : revision ? `${changedCount} episodes updated.` : "";
  const hint = overview.has_labels || isTraining ? "" : "Give two different names to label the rest.";
  setStatus(
    `${overview.is_written ? "Saved in" : "Edits will go to"} ${file}. ${overview.training_error || trainingStatus} ${hint}`,
  );
  showEpisodes();
  const suspects = overview.suspect_names;
  getElement("suspects").hidden = !suspects.length;
  getElement("suspect-text").textContent =
    `Spans in ${file} with a name like “${suspects[0]}”: ${suspects.length}. ` +
    "Unless you typed them, these are placeholders that an older version saved as labels.";
  getElement("names").replaceChildren(...overview.names.map(value => createElement("option", { value })));
  getElement("next").textContent = getSuggestion()
    ? `Most useful next: ${getSuggestion()[1]}`
    : "Nothing is left";
  getElement("next").disabled = !getSuggestion();
  getElement("pager").hidden = pageCount < 2;
  getElement("previous-page").disabled = !pageIndex;
  getElement("next-page").disabled = pageIndex === pageCount - 1;
  clearTimeout(pollTimer);
  if (isTraining) pollTimer = setTimeout(() => enqueueAction(refreshOverview), POLL_MS);
}

function syncWithVideo() {
  const video = getElement("video");
  if (!episode?.video || !video.readyState || video.currentTime === syncedTime) return;
  if (isSeekPending && (video.paused || video.seeking)) return;
  if (isNameEdited && video.paused) return; // a late event from the pause that typing caused
  isSeekPending = false;
  syncedTime = video.currentTime;
  const times = getBoundaryTimes();
  const episodeTime = video.currentTime - episode.video.offset;
  if (episodeTime < 0 || episodeTime > times.at(-1) + 0.05) {
    // the file may hold other episodes too
    video.pause();
    seekToStep(episodeTime < 0 ? 0 : getStepCount(spans) - 1);
  } else
    seekToStep(
      times.findLastIndex(time => time <= episodeTime),
      false,
    );
}

getElement("cursor").oninput = () => seekToStep(getCursorStep());
getElement("video").ontimeupdate = syncWithVideo;
getElement("video").onseeking = () => isSeekPending || commitName();
getElement("video").onseeked = () => {
  if (!isSeekPending || getElement("video").seeking) return;
  isSeekPending = false;
  syncedTime = getElement("video").currentTime;
};
// Typing pauses the video, so that the playhead stays in the span that is being named.
getElement("name").onbeforeinput = () => {
  if (getElement("video").paused) return;
  getElement("video").pause();
  syncWithVideo();
};
getElement("name").oninput = () => {
  isNameEdited = true;
};
getElement("name").onblur = () => document.activeElement !== getElement("name") && commitName(); // not when the window loses focus
getElement("name").onkeydown = event => {
  if (event.key !== "Escape") return;
  isNameEdited = false;
  showName();
};
getElement("name-form").onsubmit = event => {
  event.preventDefault();
  applyName();
  getElement("timeline").children[2 * selectedIndex].focus();
};
getElement("split").onclick = () => {
  const span = toUserSpan(spans[selectedIndex]);
  if (getCursorStep() === span.start)
    getElement("error").textContent = "Move the slider inside a span first.";
  else replaceSpans(selectedIndex, 1, { ...span, end: getCursorStep() }, { ...span, start: getCursorStep() });
};
getElement("merge").onclick = () => {
  const [first, second] = spans.slice(selectedIndex, selectedIndex + 2).map(toUserSpan);
  replaceSpans(selectedIndex, 2, { ...first, end: second.end, text: first.text || second.text });
};
getElement("accept").onclick = () => {
  const unnamedCount = spans.filter(span => !getLabel(span)).length;
  if (unnamedCount < spans.length)
    replaceSpans(0, spans.length, ...spans.map(span => (getLabel(span) ? toUserSpan(span) : span)));
  if (unnamedCount)
    getElement("error").textContent =
      `Spans with no name yet: ${unnamedCount}. Click each, and type its name.`;
};
getElement("undo").onclick = () => {
  spans = undoStack.pop();
  buildTimeline();
  seekToStep(getCursorStep(), false);
  saveSpans();
};
getElement("clear-suspects").onclick = () =>
  enqueueAction(async () => {
    await callEndpoint("clear_suspect_names");
    await openEpisode(episode.index);
  });
getElement("next").onclick = () => enqueueAction(() => openEpisode(getSuggestion()[0]));
for (const [id, step] of [
  ["previous-page", -1],
  ["next-page", 1],
])
  getElement(id).onclick = () => enqueueAction(() => refreshOverview((pageIndex += step)));

startSaving(confirmSave, () => isNameEdited);
enqueueAction(async () => {
  await refreshOverview();
  await openEpisode(getSuggestion()?.[0] ?? 0);
});
