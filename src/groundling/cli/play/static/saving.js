// The queue of unsaved edits. An edit stays queued, and is displayed as unsaved, until the server confirms it.

import { getElement, enqueueAction, callEndpoint, createElement } from "./shared.js";

const LOOPBACK_ADDRESS = "http://(127\\.0\\.0\\.1|localhost):\\d+/[\\w\\-]+/";
// By key: `{ key, description, method, values }`, and `error` after a failed attempt.
const unsavedEdits = new Map();
let statusText = "",
  onSaved,
  isLeaving = false;

const failureText = createElement("span");
const addressInput = createElement("input", {
  type: "text",
  required: true,
  pattern: LOOPBACK_ADDRESS,
  ariaLabel: "New address",
});
const addressForm = createElement(
  "form",
  { className: "controls", onsubmit: redirectToAddress },
  "If you start it again, paste its new address:",
  addressInput,
  createElement("button", {}, "Save there"),
);
const banner = createElement(
  "div",
  { id: "failure", role: "alert", hidden: true },
  createElement(
    "div",
    { className: "controls" },
    failureText,
    createElement("button", { onclick: () => enqueueAction(sendEdits) }, "Save again"),
    createElement("button", { onclick: discardEdits }, "Discard and reload"),
  ),
  addressForm,
);

export const isUnsaved = key => unsavedEdits.has(key);
export const hasUnsavedEdits = () => unsavedEdits.size > 0;

function renderStatus() {
  const failedEdits = [...unsavedEdits.values()].filter(edit => edit.error);
  getElement("saved").textContent = failedEdits.length
    ? "Not saved"
    : hasUnsavedEdits()
      ? "Saving…"
      : statusText;
  failureText.textContent = failedEdits
    .map(({ description, error }) => `Not saved: ${description}. ${error.message}`)
    .join("\n");
  banner.hidden = !failedEdits.length;
  addressForm.hidden = !failedEdits.some(edit => edit.error.isDisconnected);
}

// `text` is shown only while every edit is saved.
export function setStatus(text) {
  statusText = text;
  renderStatus();
}

async function sendEdits() {
  try {
    for (const edit of [...unsavedEdits.values()]) {
      let result;
      try {
        result = await callEndpoint(edit.method, edit.values);
      } catch (error) {
        edit.error = error;
        continue;
      }
      if (unsavedEdits.get(edit.key) === edit) unsavedEdits.delete(edit.key);
      await onSaved(edit.values, result);
    }
  } finally {
    renderStatus();
  }
}

// Replaces any unsaved edit that has the same `key`, and retries the others.
export function saveEdit(edit) {
  unsavedEdits.set(edit.key, edit);
  renderStatus();
  enqueueAction(sendEdits);
}

function discardEdits() {
  isLeaving = true;
  location.reload();
}

// A restarted server has another origin, so the edits are passed in the URL's fragment.
function redirectToAddress(event) {
  event.preventDefault();
  isLeaving = true;
  const edits = [...unsavedEdits.values()].map(edit => ({ ...edit, error: undefined }));
  location.assign(`${addressInput.value}#${encodeURIComponent(JSON.stringify(edits))}`);
}

// `callback(values, result)` runs after each confirmed edit.
// `hasDraft()` returns whether other input would be lost.
export function startSaving(callback, hasDraft = () => false) {
  onSaved = callback;
  document.body.append(banner);
  addEventListener("beforeunload", event => {
    if (!isLeaving && (hasUnsavedEdits() || hasDraft())) event.preventDefault();
  });
  const fragment = location.hash.slice(1);
  history.replaceState(null, "", location.pathname);
  if (fragment.startsWith("%5B")) JSON.parse(decodeURIComponent(fragment)).forEach(saveEdit);
}
