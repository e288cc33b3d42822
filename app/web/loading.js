// The hooks with which every page loads data, makes changes, and shows failures.

import { getJson, secret } from "./api.js";
import { notice } from "./notices.js";
import { html, useEffect, useRef, useShared, useState } from "./view.js";

export const SOON = 500; // Milliseconds, for `refresh`.
export const LATER = 4000;
const RETRY = 1500;

const sleep = (milliseconds) => new Promise((resume) => setTimeout(resume, milliseconds));

// Loads `path`, unless that is null. `refresh(data)` says after how long to ask again, or null for never.
// A new `version` asks again at once. An answer for an earlier path is never shown, and a lost connection is waited out.
export function useResource(path, { read = getJson, refresh = () => null, version } = {}) {
  const key = useShared(secret);
  const [loaded, setLoaded] = useState({});
  const [reloads, setReloads] = useState(0);

  async function follow(signal) {
    for (let pause = 0; pause !== null; await sleep(pause)) {
      try {
        const data = await read(path, { signal });
        if (signal.aborted) return;
        setLoaded({ path, key, data });
        pause = refresh(data);
      } catch (error) {
        if (signal.aborted) return;
        const isTransient = error.isTransient ?? error instanceof TypeError; // A truncated response is a TypeError.
        setLoaded((before) => (isTransient && before.path === path && before.data ? before : { path, key, error }));
        pause = isTransient ? RETRY : null;
      }
    }
  }

  useEffect(() => {
    const leaving = new AbortController();
    if (path) follow(leaving.signal);
    return () => leaving.abort();
  }, [path, key, reloads, version]);

  const { data, error } = loaded.path === path && loaded.key === key ? loaded : {};
  return { data, error, reload: () => setReloads((count) => count + 1) };
}

// Shows a resource's error or loading state, or else calls its child function with the data.
export function Loaded({ resource, children }) {
  if (resource.error) return html`<p class="card bad" role="alert">${resource.error.message}</p>`;
  if (resource.data === undefined) return html`<p class="faint loading">Loading…</p>`;
  return children(resource.data);
}

// Runs `change`, one at a time. Its failure becomes a notice, and so does a text that it returns.
export function useAction(change) {
  const isRunning = useRef(false);
  const [isBusy, setBusy] = useState(false);

  async function run(event) {
    event.preventDefault();
    if (isRunning.current) return;
    isRunning.current = true;
    setBusy(true);
    notice.set(null);
    try {
      const text = await change(event);
      if (typeof text === "string") notice.set({ text });
    } catch (error) {
      notice.set({ text: error.message, isError: true });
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
