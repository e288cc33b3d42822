// Preact, with templates that need no build step. A string only ever becomes text, so a model's names can't become markup.

import { useLayoutEffect, useState } from "./vendor/hooks.js";
import htm from "./vendor/htm.js";
import { h } from "./vendor/preact.js";

export { useEffect, useLayoutEffect, useMemo, useRef, useState } from "./vendor/hooks.js";
export { render } from "./vendor/preact.js";
export const html = htm.bind(h);

// A value that lives outside of any component.
export class Shared extends EventTarget {
  constructor(value) {
    super();
    this.value = value;
  }

  set(value) {
    if (value === this.value) return;
    this.value = value;
    this.dispatchEvent(new Event("change"));
  }
}

export function useShared(shared) {
  const [, setSeen] = useState(shared.value);
  useLayoutEffect(() => {
    const update = () => setSeen(shared.value);
    shared.addEventListener("change", update);
    return () => shared.removeEventListener("change", update);
  }, [shared]);
  return shared.value;
}
