// A page's state is in its address, `#/path?name=value`, so Back, reload and a copied link all keep it.

import { Shared } from "./view.js";

function read() {
  const [path, ...rest] = location.hash.replace(/^#\/?/, "").split("?");
  return { path, query: Object.fromEntries(new URLSearchParams(rest.join("?"))) };
}

export const address = new Shared(read());
addEventListener("hashchange", () => address.set(read()));

// Values that are missing or empty are left out.
export function withQuery(path, query = {}) {
  const text = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null && value !== "")).toString();
  return text ? `${path}?${text}` : path;
}

export const link = (path, query) => withQuery(`#/${path}`, query);
export const changedLink = (changes) => link(address.value.path, { ...address.value.query, ...changes });

export function go(path, query) {
  history.pushState(null, "", link(path, query));
  address.set(read());
}

// Changes the query, without adding a history entry.
export function amend(changes) {
  history.replaceState(history.state, "", changedLink(changes));
  address.set(read());
}
