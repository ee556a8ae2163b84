// Polling and server-sent events. Updates run only while the tab is visible, and resume after a service restart.

import { getExperimentPath, sendRequest } from "./api.js";
import { addListener } from "./dom.js";

export const POLL_INTERVAL_MS = 2000;
const waitMilliseconds = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const setOfflineBanner = (isOffline) => (document.getElementById("offline").hidden = !isOffline);

export const isActive = ({ status }) => status === "queued" || status === "running";

/**
 * Call `poll` repeatedly until `signal` aborts, or until a 404, which calls `onNotFound`. Hiding the tab aborts the
 * current call, because browsers limit the connections per host.
 */
export async function startPolling(signal, poll, onNotFound = () => {}) {
  addListener(signal, "abort", undefined, () => setOfflineBanner(false));
  while (!signal.aborted) {
    const controller = new AbortController();
    const pollSignal = AbortSignal.any([signal, controller.signal]);
    addListener(document, "visibilitychange", pollSignal, () => controller.abort());
    try {
      if (!document.hidden) await poll(pollSignal);
      setOfflineBanner(false);
    } catch (error) {
      if (error.status === 404) return onNotFound(error);
      if (!pollSignal.aborted) setOfflineBanner(true);
    }
    controller.abort();
    await waitMilliseconds(POLL_INTERVAL_MS);
  }
}

async function* iterEventData(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (partialLine + chunk.value).split("\n");
    partialLine = lines.pop();
    yield* lines.filter((line) => line.startsWith("data:")).map((line) => line.slice("data:".length));
  }
}

/** Call `onProgress` with the experiment, without its spec, whenever it changes. */
export function subscribeToProgress(id, signal, onProgress, onNotFound) {
  let previousData;
  const readEventStream = async (pollSignal) => {
    // Without the Accept header, a proxy such as JupyterHub's buffers the stream until it ends.
    const options = { signal: pollSignal, headers: { Accept: "text/event-stream" } };
    for await (const data of iterEventData(await sendRequest(getExperimentPath(id, "events"), options))) {
      setOfflineBanner(false);
      if (data !== previousData) onProgress(JSON.parse((previousData = data)));
    }
  };
  startPolling(signal, readEventStream, onNotFound);
}

/** Return a trailing-edge throttle of `callback`, with a period of `POLL_INTERVAL_MS`. */
export function throttleCallback(callback) {
  let timer;
  return () =>
    (timer ??= setTimeout(() => {
      timer = undefined;
      callback();
    }, POLL_INTERVAL_MS));
}
