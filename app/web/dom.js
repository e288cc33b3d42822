// Builds elements. Strings only ever become text nodes, so a model's names can't become markup.

const SVG = new Set(["svg", "g", "rect", "text", "line", "polyline", "title"]);

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

export function h(tag, attributes, ...children) {
  const element = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren(...present(children));
  return element;
}

export const row = (cells) => h("tr", null, cells.map((cell) => h("td", null, cell)));

export function table(headings, rows) {
  const head = h("thead", null, h("tr", null, headings.map((heading) => h("th", { scope: "col" }, heading))));
  return h("div", { class: "scroll" }, h("table", null, head, h("tbody", null, rows.map(row))));
}

export const section = (title, ...children) => h("section", { "aria-label": title }, h("h2", null, title), children);
export const faint = (...children) => h("p", { class: "faint" }, children);
export const action = (text, onclick) => h("button", { type: "button", class: "link", onclick }, text);
export const problem = (error) => h("p", { class: "card bad", role: "alert" }, error.message);

export function choice(label, values, onchange, selected) {
  const options = values.map((value) => h("option", { value, selected: value === selected }, value || "any"));
  return h("label", null, `${label} `, h("select", { onchange: (event) => onchange(event.target.value) }, options));
}

const TONES = { succeeded: "good", failed: "bad", cancelled: "warn", running: "busy" };
export const badge = (text, tone = TONES[text]) => h("span", { class: `badge ${tone ?? ""}` }, text);

export const compact = (number) => new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format(number);
export const precise = (number) => (number == null ? "not finite" : number === 0 ? "0" : number < 0.001 ? number.toExponential(2) : number.toPrecision(3));
export const time = (text) => h("time", { datetime: text }, new Date(text).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" }));
export const shape = (sizes) => (sizes ? `[${sizes.map((size) => size ?? "?").join(", ")}]` : "any shape");

export function bytes(count) {
  const power = Math.min(Math.floor(Math.log10(Math.max(count, 1)) / 3), 3);
  return `${Number((count / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB"][power]}`;
}
