// Messages that stay in sight wherever the page is scrolled to.

import { request } from "./api.js";
import { html, Shared, useEffect, useShared } from "./view.js";

const GOOD_NEWS_MILLISECONDS = 6000;
const PROBE_MILLISECONDS = 2000;

export const notice = new Shared(null); // { text, isError, afterOutage }. The last replaces the text when the service is back.
const staleness = new Shared(new Map()); // Why each resource that is out of date could not be loaded.

// A reason of null says that the resource is up to date again, or no longer shown.
export function setStale(resource, reason) {
  if ((staleness.value.get(resource) ?? null) === reason) return;
  const reasons = new Map(staleness.value);
  if (reason === null) reasons.delete(resource);
  else reasons.set(resource, reason);
  staleness.set(reasons);
}

// `what` is a sentence that says which action failed.
export function reportFailure(what, error) {
  const afterOutage = error.isOutage && `${what} The service is back, so you can try again.`;
  notice.set({ text: `${what} ${error.message}`, isError: true, afterOutage });
}

function Notice({ shown }) {
  async function probe() {
    const isBack = await request("v1/key").then(() => true, () => false);
    if (isBack && notice.value === shown) notice.set({ text: shown.afterOutage, isError: true, isOver: true });
  }

  useEffect(() => {
    if (shown.isError && !shown.afterOutage) return undefined;
    const timer = shown.isError ? setInterval(probe, PROBE_MILLISECONDS) : setTimeout(() => notice.set(null), GOOD_NEWS_MILLISECONDS);
    return () => clearTimeout(timer);
  }, [shown]);

  const tone = shown.isOver ? "" : shown.isError ? "bad" : "good";
  return html`
    <p class="card ${tone}" role=${tone === "bad" ? "alert" : "status"}>
      <span>${shown.text}</span>
      <button type="button" class="link" onClick=${() => notice.set(null)}>Dismiss</button>
    </p>`;
}

export function Notices() {
  const shown = useShared(notice);
  const [reason] = useShared(staleness).values();
  return html`
    <div class="notices">
      ${reason && html`<p class="card warn" role="alert">This page may be out of date. ${reason} Trying again…</p>`}
      ${shown && html`<${Notice} shown=${shown} />`}
    </div>`;
}
