// The hooks with which every page loads data, makes changes, and shows failures.

import { getJson, secret } from "./api.js";
import { notice, reportFailure, setStale } from "./notices.js";
import { html, useEffect, useRef, useShared, useState } from "./view.js";

export const SOON = 500; // Milliseconds, for `refresh`.
export const LATER = 4000;
const FIRST_RETRY = 1000;
const LONGEST_RETRY = 8000;
const OVERDUE = 8000; // An answer that takes longer gets a warning. A long poll must be shorter.
const FIRST_DEADLINE = 20_000; // It doubles after each miss, so that a slow answer arrives in the end.

const NO_ANSWER = "The service does not answer.";

const sleep = (milliseconds) => new Promise((resume) => setTimeout(resume, milliseconds));

function useStaleWarning(reason) {
  const holder = useRef();
  useEffect(() => {
    setStale(holder, reason);
    return () => setStale(holder, null);
  }, [reason]);
}

// Loads `path`, unless that is null. `refresh(data)` says after how long to ask again, or null for never.
// A new `version` asks again at once. An answer for an earlier path is never shown.
// While the service fails or hangs, the last data stays with a warning, and the request is repeated.
export function useResource(path, { read = getJson, refresh = () => null, version } = {}) {
  const key = useShared(secret);
  const [loaded, setLoaded] = useState({});
  const [reloads, setReloads] = useState(0);

  // Adds to what is known of this path, and drops what was known of another.
  const update = (change) => setLoaded((before) => ({ path, key, ...change(before.path === path && before.key === key ? before : {}) }));

  async function follow(signal) {
    let [retry, deadline] = [FIRST_RETRY, FIRST_DEADLINE];
    for (let pause = 0; pause !== null && !signal.aborted; await sleep(pause)) {
      const late = new AbortController();
      const timers = [
        setTimeout(() => signal.aborted || update((before) => ({ ...before, staleReason: NO_ANSWER })), OVERDUE),
        setTimeout(() => late.abort(), deadline),
      ];
      try {
        const data = await read(path, { signal: AbortSignal.any([signal, late.signal]) });
        if (signal.aborted) return;
        update(() => ({ data }));
        [pause, retry] = [refresh(data), FIRST_RETRY];
      } catch (error) {
        if (signal.aborted) return;
        if (late.signal.aborted) {
          [pause, deadline] = [0, 2 * deadline];
        } else if (error.isTransient ?? error instanceof TypeError) { // A truncated response is a TypeError.
          update(({ data }) => (data === undefined ? { error } : { data, staleReason: error.message }));
          [pause, retry] = [retry, Math.min(2 * retry, LONGEST_RETRY)];
        } else {
          update(() => ({ error }));
          pause = null;
        }
      } finally {
        timers.forEach(clearTimeout);
      }
    }
  }

  useEffect(() => {
    const leaving = new AbortController();
    if (path) follow(leaving.signal);
    return () => leaving.abort();
  }, [path, key, reloads, version]);

  const { data, error, staleReason = null } = loaded.path === path && loaded.key === key ? loaded : {};
  useStaleWarning(staleReason);
  return { data, error, reload: () => setReloads((count) => count + 1) };
}

// Shows a resource's error or loading state, or else calls its child function with the data.
export function Loaded({ resource, children }) {
  if (resource.error) return html`<p class="card bad" role="alert">${resource.error.message}</p>`;
  if (resource.data === undefined) return html`<p class="faint loading">Loading…</p>`;
  return children(resource.data);
}

// Runs `change`, one at a time. Its failure becomes a notice, and so does a text that it returns.
// The notice starts with `failure`, or else names the control that was used.
export function useAction(change, failure) {
  const isRunning = useRef(false);
  const [isBusy, setBusy] = useState(false);

  async function run(event) {
    event.preventDefault();
    if (isRunning.current) return;
    const control = event.submitter ?? event.currentTarget;
    const what = failure ?? `“${control.textContent.trim()}” failed.`;
    isRunning.current = true;
    setBusy(true);
    notice.set(null);
    try {
      const text = await change(event);
      if (typeof text === "string") notice.set({ text });
    } catch (error) {
      reportFailure(what, error);
    } finally {
      isRunning.current = false;
      setBusy(false);
    }
  }

  return { run, isBusy };
}

// Debounces a value, so that typing doesn't send a request for every key.
export function useSettled(value, milliseconds) {
  const [settled, setSettled] = useState(value);
  useEffect(() => {
    const timer = setTimeout(() => setSettled(value), milliseconds);
    return () => clearTimeout(timer);
  }, [value]);
  return settled;
}
