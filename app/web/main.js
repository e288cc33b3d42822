// Shows the page that the address names.

import { key } from "./api.js";
import { convertPage } from "./convert.js";
import { faint, fill, h, problem } from "./dom.js";
import { jobPage } from "./job.js";
import { batchesPage, batchPage, jobsPage } from "./lists.js";
import { operatorsPage } from "./operators.js";

const main = document.querySelector("main");
let leaving = new AbortController();

function keyPage(page, _signal, reason) {
  const field = h("input", { type: "password", size: 48, autocomplete: "off", pattern: " *[!-~]* *" });
  function save(event) {
    event.preventDefault();
    key.set(field.value.trim());
    if (location.hash === "#/key") location.hash = "#/";
    else show();
  }
  const note = faint("It stays in this browser. `lowerdeck keys create NAME` makes one; an empty field forgets it.");
  const button = h("button", { class: "primary" }, "Save");
  fill(page, h("h1", null, "API key"), reason && problem(reason), h("form", { onsubmit: save }, h("label", null, "Key ", field), note, button));
}

const PAGES = {
  "": convertPage,
  jobs: (page, signal, id) => (id ? jobPage : jobsPage)(page, signal, id),
  batches: (page, signal, id) => (id ? batchPage : batchesPage)(page, signal, id),
  operators: operatorsPage,
  key: (page) => keyPage(page),
};

function freshPage() {
  leaving.abort();
  leaving = new AbortController();
  return fill(main, h("div")).firstChild;
}

async function show() {
  const [, name = "", id] = location.hash.split("/");
  const page = freshPage();
  const { signal } = leaving;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.getAttribute("href") === `#/${name}` ? "page" : null;
  }
  try {
    if (!Object.hasOwn(PAGES, name)) throw new Error("There is no such page.");
    await PAGES[name](page, signal, id && encodeURIComponent(id));
  } catch (error) {
    if (!signal.aborted) fill(page, problem(error));
  }
}

addEventListener("hashchange", () => (show(), main.focus()));
addEventListener("needs-key", (event) => {
  keyPage(freshPage(), null, event.detail);
  main.querySelector("input").focus();
});
addEventListener("unhandledrejection", (event) => event.reason.status !== 401 && main.prepend(problem(event.reason)));
show();
