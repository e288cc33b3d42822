// Compares two jobs.

import { amend, link, withQuery } from "./address.js";
import { describeOptions } from "./format.js";
import { Loaded, useResource } from "./loading.js";
import { html } from "./view.js";
import { Badge, Table } from "./widgets.js";

function describe(job) {
  const made = new Date(job.created_at).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
  return [job.model_name || job.id, job.target, made, job.retry > 0 && `retry ${job.retry}`, describeOptions(job)].filter(Boolean).join(", ");
}

function JobChoice({ label, name, id = "", recent }) {
  const isListed = !id || recent.some((job) => job.id === id);
  const older = useResource(isListed ? null : `v1/jobs/${encodeURIComponent(id)}`).data;
  return html`
    <div class="row choices">
      <label>
        ${label}
        <select value=${id} onChange=${(event) => amend({ [name]: event.target.value })}>
          <option value="">Choose a job</option>
          ${[...(older ? [older] : []), ...recent].map((job) => html`<option value=${job.id}>${describe(job)}</option>`)}
        </select>
      </label>
      ${id && html`<a href=${link(`jobs/${id}`)}>Open it</a>`}
    </div>`;
}

function Changes({ changes }) {
  if (!changes.length) return html`<p class="card good">Nothing changed in their interface, size, accuracy or cost.</p>`;
  const columns = {
    What: (change) => [change.topic, change.what].filter(Boolean).join(", "),
    Old: (change) => change.old,
    New: (change) => change.new,
    Difference: (change) => change.difference && html`<${Badge} tone=${change.is_worse ? "bad" : ""}>${change.difference}<//>`,
    "Because of": (change) => change.causes.map((cause) => html`<div>${cause}</div>`),
  };
  return html`<div class="wraps"><${Table} columns=${columns} items=${changes} /></div>`;
}

export function ComparePage({ query }) {
  const recent = useResource("v1/jobs?reports=false&limit=100");
  const comparison = useResource(query.old && query.new ? withQuery(`v1/jobs/${encodeURIComponent(query.new)}/comparison`, { old: query.old }) : null);
  const page = ({ jobs }) => {
    const ended = jobs.filter((job) => job.finished_at);
    return html`
      <${JobChoice} label="Old" name="old" id=${query.old} recent=${ended} />
      <${JobChoice} label="New" name="new" id=${query.new} recent=${ended} />
      ${query.old && query.new && html`<${Loaded} resource=${comparison}>${Changes}<//>`}`;
  };
  return html`<h1>Compare two jobs</h1><${Loaded} resource=${recent}>${page}<//>`;
}
