// Messages that stay in sight wherever the page is scrolled to.

import { isOffline, request } from "./api.js";
import { html, Shared, useEffect, useShared } from "./view.js";

const GOOD_NEWS_MILLISECONDS = 6000;
const PROBE_MILLISECONDS = 2000;

export const notice = new Shared(null); // { text, isError }

function LostConnection() {
  useEffect(() => {
    const timer = setInterval(() => request("healthz").catch(() => {}), PROBE_MILLISECONDS);
    return () => clearInterval(timer);
  }, []);
  return html`<p class="card warn" role="alert">The connection is lost, so this page may be out of date. Trying again…</p>`;
}

function Notice({ shown }) {
  useEffect(() => {
    if (shown.isError) return undefined;
    const timer = setTimeout(() => notice.set(null), GOOD_NEWS_MILLISECONDS);
    return () => clearTimeout(timer);
  }, [shown]);
  return html`
    <p class="card ${shown.isError ? "bad" : "good"}" role=${shown.isError ? "alert" : "status"}>
      <span>${shown.text}</span>
      <button type="button" class="link" onClick=${() => notice.set(null)}>Dismiss</button>
    </p>`;
}

export function Notices() {
  const shown = useShared(notice);
  const isLost = useShared(isOffline);
  return html`<div class="notices">${isLost && html`<${LostConnection} />`}${shown && html`<${Notice} shown=${shown} />`}</div>`;
}
