// Shows the page that the address names.

import { address, link } from "./address.js";
import { keyRefusal } from "./api.js";
import { BatchPage } from "./batch.js";
import { ComparePage } from "./compare.js";
import { ConvertPage } from "./convert/page.js";
import { JobPage } from "./job/page.js";
import { Account, KeyPage } from "./key.js";
import { BatchesPage, JobsPage, ModelsPage } from "./lists.js";
import { notice, Notices } from "./notices.js";
import { OperatorsPage } from "./operators.js";
import { keepScrollPositions } from "./scrolling.js";
import { html, render, useLayoutEffect, useRef, useShared } from "./view.js";

const PAGES = new Map([
  ["", { title: "Convert", Page: ConvertPage }],
  ["jobs", { title: "Jobs", Page: JobsPage, ItemPage: JobPage }],
  ["batches", { title: "Batches", Page: BatchesPage, ItemPage: BatchPage }],
  ["models", { title: "Models", Page: ModelsPage }],
  ["operators", { title: "Operators", Page: OperatorsPage, isPublic: true }],
  ["compare", { title: "Compare", Page: ComparePage, isHidden: true }],
  ["key", { title: "API key", Page: KeyPage, isHidden: true }],
]);

const NoPage = () => html`<p class="card bad" role="alert">There is no such page.</p>`;

function pageFor(known, id, needsKey) {
  if (!known) return NoPage;
  if (needsKey && !known.isPublic) return KeyPage;
  return (id ? known.ItemPage : known.Page) ?? NoPage;
}

function App() {
  const { path, query } = useShared(address);
  const [name, id] = path.split("/");
  const Page = pageFor(PAGES.get(name), id, useShared(keyRefusal));
  const main = useRef();

  useLayoutEffect(() => {
    document.title = `${PAGES.get(name)?.title ?? "No such page"} · Lowerdeck`;
    if (notice.value?.isError) notice.set(null);
    if (!main.current.contains(document.activeElement)) main.current.focus({ preventScroll: true });
  }, [path]);

  const links = [...PAGES].filter(([, page]) => !page.isHidden);
  return html`
    <header>
      <strong>Lowerdeck</strong>
      <nav aria-label="Pages">
        ${links.map(([to, page]) => html`<a href=${link(to)} aria-current=${to === name ? "page" : null}>${page.title}</a>`)}
        <a href="docs">Swagger</a>
      </nav>
      <${Account} />
    </header>
    <${Notices} />
    <main ref=${main} tabindex="-1"><${Page} key=${path} id=${id && encodeURIComponent(id)} query=${query} /></main>`;
}

// Ignores a double click's second click, since the first may already have put another control in that place.
function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.closest("a, button:not(.repeats)")) return;
  event.preventDefault();
  event.stopPropagation();
}

addEventListener("click", ignoreSecondClick, { capture: true });
keepScrollPositions();
render(html`<${App} />`, document.querySelector("#app"));
