// Back, Forward and a reload return to where the page was scrolled. The browser tries that before the page has loaded.

import { address } from "./address.js";

let entry; // The key in sessionStorage of the history entry that is shown.
let path;
let wanted = null; // The position to return to, until the page is long enough or the user takes over.

function arrive() {
  const isAnotherPage = path !== address.value.path;
  path = address.value.path;
  if (entry && history.state?.entry === entry) return;
  const isKnown = Boolean(history.state?.entry);
  if (!isKnown) history.replaceState({ entry: `lowerdeck-scroll-${Math.random()}` }, "");
  entry = history.state.entry;
  wanted = isKnown ? Number(sessionStorage.getItem(entry)) : null;
  if (isKnown || isAnotherPage) scrollTo(0, wanted ?? 0);
  remember();
}

function remember() {
  if (wanted === null && history.state?.entry === entry) sessionStorage.setItem(entry, scrollY);
}

function followGrowth() {
  if (wanted === null) return;
  scrollTo(0, wanted);
  if (Math.abs(scrollY - wanted) < 1 && !document.querySelector(".loading")) wanted = null;
}

export function keepScrollPositions() {
  history.scrollRestoration = "manual";
  address.addEventListener("change", arrive);
  addEventListener("scroll", remember);
  for (const input of ["wheel", "pointerdown", "keydown"]) {
    addEventListener(input, () => (wanted = null), { passive: true });
  }
  new ResizeObserver(followGrowth).observe(document.body);
  arrive();
}
