// Lists of jobs, batches and stored models. They keep themselves up to date.

import { changedLink, link, withQuery } from "./address.js";
import { bytes, describeOptions, isUnverified } from "./format.js";
import { LATER, Loaded, SOON, useResource, useSettled } from "./loading.js";
import { html } from "./view.js";
import { Badge, Choice, DeleteButton, Search, Table, Time } from "./widgets.js";

const STATUSES = ["", "queued", "running", "succeeded", "failed", "cancelled"];
const TONES = { succeeded: "good", failed: "bad", cancelled: "warn", running: "busy" };
const TYPING_MILLISECONDS = 250;

export const FIRST_PAGE = { after: null, before: null };
export const isActive = (item) => item.status === "queued" || item.status === "running";
export const Status = ({ of }) => html`<${Badge} tone=${TONES[of.status]}>${of.status}<//>`;

// A batch's deleted jobs still count for its status, so they are named too.
export function describeCounts(batch) {
  const listed = (counts, words) => Object.entries(counts).filter(([, count]) => count).map(([status, count]) => `${count} ${words(status)}`);
  const deleted = (status) => `deleted that had ${status === "cancelled" ? "been cancelled" : status}`;
  return [listed(batch.counts, String).join(", "), listed(batch.deleted, deleted).join(", ")].filter(Boolean).join("; ");
}

function PageLinks({ query, page }) {
  const to = (text, cursor) => html`<a href=${changedLink({ ...FIRST_PAGE, ...cursor })} onClick=${() => scrollTo(0, 0)}>${text}</a>`;
  const isFirst = !page.previous && (page.next || !(query.after || query.before));
  return html`
    <p class="row">
      ${!isFirst && to("Newest")}
      ${page.previous && to("Newer", { before: page.previous })}
      ${page.next && to("Older", { after: page.next })}
    </p>`;
}

// Shows one page of the API's list `kind`. `columns(page)` gives the table's columns. A new `version` reloads the rows.
function PagedTable({ kind, query, filters, columns, describe, version, onDeleted }) {
  const name = useSettled(query.name, TYPING_MILLISECONDS);
  const page = useResource(withQuery(`v1/${kind}`, { ...filters, name, after: query.after, before: query.before }), {
    refresh: (data) => (data[kind].some(isActive) ? SOON : LATER),
    version,
  });

  function deleteButton(item) {
    function afterwards() {
      page.reload();
      onDeleted?.();
    }
    return html`<${DeleteButton} class="link" path=${`v1/${kind}/${item.id}`} what=${describe(item)} onDeleted=${afterwards} />`;
  }

  function rows(data) {
    const isNarrowed = query.name || query.status || query.target || query.after || query.before;
    return html`
      ${data[kind].length > 0 && html`<div class="list"><${Table} columns=${{ ...columns(data), "": deleteButton }} items=${data[kind]} /></div>`}
      ${data[kind].length === 0 && html`<p class="faint">No ${kind}${isNarrowed && " match"}.</p>`}
      <${PageLinks} query=${query} page=${data} />`;
  }

  return html`<${Loaded} resource=${page}>${rows}<//>`;
}

const NameSearch = ({ query }) => html`<${Search} label="Name" name="name" value=${query.name} resets=${FIRST_PAGE} />`;

function JobStatus({ job }) {
  if (job.status === "running") return html`<${Status} of=${job} /> ${job.stages.at(-1)}`;
  if (job.status === "failed" && job.verification === "failed") return html`<${Badge} tone="bad">failed: wrong results<//>`;
  if (job.status === "failed" && isUnverified(job.verification)) return html`<${Badge} tone="warn">failed: not verified<//>`;
  if (job.status !== "succeeded") return html`<${Status} of=${job} />`;
  const isVerified = job.verification === "passed";
  return html`
    <${Badge} tone=${isVerified ? "good" : "warn"}>succeeded, ${isVerified ? "verified" : "not verified"}<//>
    ${job.cached && html`<span class="faint"> (cached)</span>`}`;
}

function BatchOf({ job, names }) {
  return html`<a href=${link(`batches/${job.batch_id}`)}>${names[job.batch_id] || job.batch_id.slice(0, 8)}</a>`;
}

function Retries({ job }) {
  const notes = [job.retry > 0 && `retry ${job.retry}`, job.superseded && "replaced by a retry"].filter(Boolean);
  return notes.length > 0 && html`<div class="faint">${notes.join(", ")}</div>`;
}

export function JobList({ query, batchId, version, onDeleted }) {
  const targets = useResource("v1/targets").data?.targets.map((target) => target.name) ?? [];
  const columns = (page) => ({
    Model: (job) => html`<a href=${link(`jobs/${job.id}`)}>${job.model_name || job.id}</a>`,
    Target: (job) => job.target,
    Status: (job) => html`<${JobStatus} job=${job} /><${Retries} job=${job} />`,
    Options: page.jobs.some(describeOptions) && ((job) => describeOptions(job) || null),
    Batch: !batchId && page.jobs.some((job) => job.batch_id) && ((job) => job.batch_id && html`<${BatchOf} job=${job} names=${page.batch_names} />`),
    Created: (job) => html`<${Time} at=${job.created_at} />`,
  });
  const filters = { status: query.status, target: query.target, batch_id: batchId, reports: "false" };
  const describe = (job) => `the ${job.target} job of "${job.model_name}" and its files`;
  return html`
    <div class="row">
      <${NameSearch} query=${query} />
      <${Choice} label="Status" name="status" value=${query.status} values=${STATUSES} resets=${FIRST_PAGE} />
      <${Choice} label="Target" name="target" value=${query.target} values=${["", ...targets]} resets=${FIRST_PAGE} />
    </div>
    <${PagedTable} kind="jobs" ...${{ query, filters, columns, describe, version, onDeleted }} />`;
}

export const JobsPage = ({ query }) => html`<h1>Jobs</h1><${JobList} query=${query} />`;

export const describeBatch = (batch) => `the batch "${batch.name || batch.id}" and its jobs`;

export function BatchesPage({ query }) {
  const columns = () => ({
    Batch: (batch) => html`<a href=${link(`batches/${batch.id}`)}>${batch.name || batch.id}</a>`,
    Status: (batch) => html`<${Status} of=${batch} />`,
    Jobs: describeCounts,
    Created: (batch) => html`<${Time} at=${batch.created_at} />`,
  });
  return html`
    <h1>Batches</h1>
    <${NameSearch} query=${query} />
    <${PagedTable} kind="batches" query=${query} columns=${columns} describe=${describeBatch} />`;
}

export function ModelsPage({ query }) {
  const columns = () => ({
    Model: (model) => html`<a href=${link("", { model: model.id, name: model.name })}>${model.name || model.id}</a>`,
    Size: (model) => bytes(model.bytes),
    Stored: (model) => html`<${Time} at=${model.created_at} />`,
  });
  return html`
    <h1>Models</h1>
    <p class="faint">Choose one to convert it without another upload. Deleting one leaves its jobs.</p>
    <${NameSearch} query=${query} />
    <${PagedTable} kind="models" query=${query} columns=${columns} describe=${(model) => `the stored model "${model.name}"`} />`;
}
