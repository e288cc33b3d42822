// Lists of jobs and batches, and one batch.

import { download, json, poll, post } from "./api.js";
import { badge, choice, faint, fill, h, row, table, time } from "./dom.js";

const STATUSES = ["", "queued", "running", "succeeded", "failed", "cancelled"];

// Loads the first page, and the next on request.
async function pagedTable(kind, query, headings, cells) {
  const view = table(headings, []);
  const more = h("button", { type: "button", onclick: () => load() }, "Older");
  let after = "";
  async function load() {
    const page = await json(`v1/${kind}?${new URLSearchParams(Object.entries({ ...query, after }).filter(([, value]) => value))}`);
    view.querySelector("tbody").append(...page[kind].map((item) => row(cells(item))));
    more.hidden = !(after = page.next);
    return page[kind].length;
  }
  return (await load()) ? [view, h("p", null, more)] : faint(`No ${kind}.`);
}

function jobTable(query) {
  const cells = (job) => [
    h("a", { href: `#/jobs/${job.id}` }, job.model_name || job.id),
    job.target,
    [badge(job.status), job.cached && " (cached)", job.status === "running" && ` ${job.stages.at(-1) ?? ""}`],
    query.batch_id ? job.option_set : time(job.created_at),
  ];
  return pagedTable("jobs", { ...query, reports: "false" }, ["Model", "Target", "Status", query.batch_id ? "Options" : "Created"], cells);
}

export async function jobsPage(page) {
  const [list, query] = [h("div"), {}];
  const refresh = async (change) => fill(list, await jobTable(Object.assign(query, change)));
  const targets = ["", ...(await json("v1/targets")).targets.map((target) => target.name)];
  const filters = [choice("Status", STATUSES, (status) => refresh({ status })), choice("Target", targets, (target) => refresh({ target }))];
  fill(page, h("h1", null, "Jobs"), h("div", { class: "row" }, filters), list);
  await refresh();
}

const counts = (batch) => Object.entries(batch.counts).filter(([, count]) => count).map(([status, count]) => `${count} ${status}`).join(", ");

export async function batchesPage(page) {
  const cells = (batch) => [h("a", { href: `#/batches/${batch.id}` }, batch.name || batch.id), badge(batch.status), counts(batch), time(batch.created_at)];
  fill(page, h("h1", null, "Batches"), await pagedTable("batches", {}, ["Batch", "Status", "Jobs", "Created"], cells));
}

export async function batchPage(page, signal, id) {
  const [title, summary, actions, list] = [h("h1"), h("div", { role: "status" }), h("div", { class: "row" }), h("div")];
  const query = { batch_id: id };
  const refresh = async (change) => fill(list, await jobTable(Object.assign(query, change)));
  const button = (text, verb) => h("button", { type: "button", onclick: () => post(`v1/batches/${id}/${verb}`) }, text);
  fill(page, title, summary, actions, choice("Status", STATUSES, (status) => refresh({ status })), list);
  let shown = {};
  await poll(`v1/batches/${id}`, signal, async (batch) => {
    const left = batch.counts.queued + batch.counts.running;
    if (batch.status !== shown.status) {
      fill(actions, left ? button("Cancel", "cancel") : download(`v1/batches/${id}/bundle.zip`, `${id}.zip`, "Download all"), batch.status === "failed" && button("Retry the failed", "retry"));
    }
    if (JSON.stringify(batch) !== JSON.stringify(shown)) {
      fill(title, `Batch ${batch.name || batch.id}`);
      fill(summary, h("p", null, badge(batch.status), `: ${counts(batch)}`), left > 0 && h("progress", { value: batch.total - left, max: batch.total, "aria-label": "Jobs ended" }));
      await refresh();
    }
    shown = batch;
    return !left && batch.status !== "failed"; // A retry may start it again.
  });
}
