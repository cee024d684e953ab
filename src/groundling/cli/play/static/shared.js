// Helpers of both pages. User text is inserted only as text nodes, never as HTML.

export const getElement = id => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export const formatPercent = fraction => `${Math.round(100 * fraction)}%`;

// POSTs `values` to the controller method `name`, and returns the decoded response.
export async function callEndpoint(name, values = {}) {
  const response = await fetch(name, { method: "POST", body: JSON.stringify(values) }).catch(() => {
    throw Object.assign(new Error("Groundling has stopped, or cannot be reached."), { isDisconnected: true });
  });
  const result = await response.json().catch(() => undefined);
  if (!response.ok || result === undefined)
    throw new Error(result?.error ?? "Groundling failed; see its terminal.");
  return result;
}

let actionQueue = Promise.resolve();

// Actions run one at a time, in the order of the user's events.
export function enqueueAction(action) {
  actionQueue = actionQueue.then(action).catch(error => {
    getElement("error").textContent = error.message;
  });
}

// Clear the error, but not on `pointerdown`: the layout would shift, and the click would miss its target.
for (const type of ["click", "keydown"])
  addEventListener(
    type,
    () => {
      getElement("error").textContent = "";
    },
    true,
  );
