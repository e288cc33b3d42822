// One batch, and its jobs.

import { amend, go } from "./address.js";
import { post } from "./api.js";
import { counted } from "./format.js";
import { describeBatch, describeCounts, FIRST_PAGE, isActive, JobList, Status } from "./lists.js";
import { LATER, Loaded, SOON, useResource } from "./loading.js";
import { Variants } from "./variants.js";
import { html, useState } from "./view.js";
import { ActionButton, DeleteButton, Download } from "./widgets.js";

function Summary({ batch }) {
  const left = batch.counts.queued + batch.counts.running;
  return html`
    <div role="status">
      <p><${Status} of=${batch} />: ${describeCounts(batch)}</p>
      ${left > 0 && html`<progress value=${batch.total - left} max=${batch.total} aria-label="Jobs ended" />`}
    </div>`;
}

function Actions({ batch, onChanged }) {
  const path = `v1/batches/${batch.id}`;
  const unfinished = batch.counts.failed + batch.counts.cancelled;

  async function cancel() {
    await post(`${path}/cancel`);
    onChanged();
  }

  async function retry() {
    await post(`${path}/retry?cancelled=true`);
    amend(FIRST_PAGE); // The new jobs are the newest.
    onChanged();
    return `Started ${counted(unfinished, "job")} again, at ${new Date().toLocaleTimeString()}.`;
  }

  return html`
    <div class="row">
      ${isActive(batch) && html`<${ActionButton} does=${cancel}>Cancel<//>`}
      ${!isActive(batch) && html`<${Download} path=${`${path}/bundle.zip`} name=${`${batch.id}.zip`}>Download all<//>`}
      ${!isActive(batch) && unfinished > 0 && html`<${ActionButton} does=${retry}>Retry ${counted(unfinished, "job")}<//>`}
      <${DeleteButton} path=${path} what=${describeBatch(batch)} onDeleted=${() => go("batches")} />
    </div>`;
}

export function BatchPage({ id, query }) {
  const [version, setVersion] = useState(0);
  const resource = useResource(`v1/batches/${id}`, { refresh: (batch) => (isActive(batch) ? SOON : LATER), version });
  const onChanged = () => setVersion((count) => count + 1);
  const page = (batch) => html`
    <h1>Batch ${batch.name || batch.id}</h1>
    <${Summary} batch=${batch} />
    <${Actions} batch=${batch} onChanged=${onChanged} />
    ${!isActive(batch) && batch.total > 0 && html`<${Variants} batch=${batch} version=${`${version} ${batch.total}`} /><h2>Jobs</h2>`}
    <${JobList} query=${query} batchId=${id} version=${`${version} ${batch.status}`} onDeleted=${onChanged} />`;
  return html`<${Loaded} resource=${resource}>${page}<//>`;
}
