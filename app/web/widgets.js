// Small parts that several pages use.

import { amend } from "./address.js";
import { remove, request, secret } from "./api.js";
import { useAction } from "./loading.js";
import { html } from "./view.js";

export const Badge = ({ tone = "", children }) => html`<span class="badge ${tone}">${children}</span>`;
export const Section = ({ title, children }) => html`<section aria-label=${title}><h2>${title}</h2>${children}</section>`;
export const Link = ({ onClick, children }) => html`<button type="button" class="link" onClick=${onClick}>${children}</button>`;
export const joined = (items) => items.map((item, place) => [place > 0 && ", ", item]);

// The API's texts put names in `backticks`.
export const Prose = ({ text }) => text.split("`").map((part, place) => (place % 2 ? html`<code>${part}</code>` : part));

// `columns` maps each heading to a function that gives an item's cell, or to false to leave the column out.
export function Table({ columns, items }) {
  const shown = Object.entries(columns).filter(([, cell]) => cell);
  const row = (item) => html`<tr key=${item.id}>${shown.map(([heading, cell]) => html`<td data-heading=${heading}>${cell(item)}</td>`)}</tr>`;
  return html`
    <div class="scroll">
      <table>
        <thead><tr>${shown.map(([heading]) => html`<th scope="col">${heading}</th>`)}</tr></thead>
        <tbody>${items.map(row)}</tbody>
      </table>
    </div>`;
}

export function Time({ at }) {
  return html`<time datetime=${at}>${new Date(at).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" })}</time>`;
}

// Choice and Search set the address's parameter `name`, and clear those in `resets`.
export function Choice({ label, name, value = "", values, blank = "any", resets }) {
  return html`
    <label>
      ${label}
      <select value=${value} onChange=${(event) => amend({ ...resets, [name]: event.target.value })}>
        ${values.map((one) => html`<option value=${one}>${one || blank}</option>`)}
      </select>
    </label>`;
}

export function Search({ label, name, value = "", resets }) {
  const onInput = (event) => amend({ ...resets, [name]: event.target.value });
  return html`<label>${label}<input type="search" maxlength="255" value=${value} onInput=${onInput} /></label>`;
}

export function ActionButton({ does, failure, children, ...attributes }) {
  const action = useAction(does, failure);
  return html`<button type="button" aria-busy=${action.isBusy} onClick=${action.run} ...${attributes}>${children}</button>`;
}

export function DeleteButton({ path, what, onDeleted, ...attributes }) {
  async function ask() {
    if (!confirm(`Delete ${what}? This can't be undone.`)) return undefined;
    await remove(path);
    onDeleted();
    return `Deleted ${what}.`;
  }
  return html`<${ActionButton} does=${ask} failure=${`Could not delete ${what}.`} ...${attributes}>Delete<//>`;
}

export function Download({ path, name, children = name }) {
  // A plain link can't carry the key.
  const withKey = useAction(async () => {
    const url = URL.createObjectURL(await (await request(path)).blob());
    Object.assign(document.createElement("a"), { href: url, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(url), 60_000);
  }, `Could not download ${name}.`);
  return html`<a href=${path} download=${name} aria-busy=${withKey.isBusy} onClick=${secret.value ? withKey.run : null}>${children}</a>`;
}
