// One job: its stages while it runs, and then all that it found.

import { amend, go, link } from "../address.js";
import { getJson, post } from "../api.js";
import { fieldsFor, optionsByScope } from "../convert/options.js";
import { Diagnostics } from "../diagnostics.js";
import { bytes, counted } from "../format.js";
import { Loaded, SOON, useResource } from "../loading.js";
import { html, useMemo } from "../view.js";
import { ActionButton, DeleteButton, Download, Section } from "../widgets.js";
import { Accuracy } from "./accuracy.js";
import { Cost } from "./cost.js";
import { Devices } from "./devices.js";
import { Graph } from "./graph.js";
import { Interface } from "./interface.js";
import { Ir } from "./ir.js";
import { Nodes } from "./nodes.js";
import { ErrorPlot } from "./plots.js";
import { Quantization } from "./quantization.js";
import { Options, Repeat } from "./repeat.js";
import { Verdict } from "./verdict.js";

async function readFiles(path, init) {
  const files = (await getJson(path, init)).artifacts.filter((file) => !file.name.startsWith("ir/"));
  const hasNodes = files.some((file) => file.name === "nodes.json");
  return { files, nodes: hasNodes ? (await getJson(`${path}/nodes.json`, init)).nodes : [] };
}

function Actions({ job, onChanged }) {
  const path = `v1/jobs/${job.id}`;

  async function cancel() {
    await post(`${path}/cancel`);
    onChanged();
  }

  async function convertAgain() {
    const [{ model, inputs }, { targets }] = await Promise.all([post(`${path}/store`), getJson("v1/targets")]);
    const files = { model: model.id, name: job.model_name, inputs: inputs?.id, inputs_name: inputs && (job.inputs_name ?? inputs.name) };
    go("", { ...files, targets: job.target, ...fieldsFor(job.target, job.options, optionsByScope(targets)) });
  }

  return html`
    <div class="row">
      <${ActionButton} does=${convertAgain}>Change and convert again<//>
      ${job.report && html`<a href=${link("compare", { new: job.id })}>Compare with another job</a>`}
      ${!job.report && html`<${ActionButton} does=${cancel}>Cancel<//>`}
      <${DeleteButton} path=${path} what=${`the ${job.target} job of "${job.model_name}" and its files`} onDeleted=${() => go("jobs")} />
    </div>`;
}

function Reproducer({ repro }) {
  const options = Object.keys(repro.options).length > 0 ? html`the options <code>${JSON.stringify(repro.options)}</code>` : "no options";
  return html`<p class="faint">${repro.model} has ${counted(repro.nodes.length, "node")}. It fails in the same way on repro.npz, with ${options}.</p>`;
}

function Downloads({ job, files }) {
  const base = `v1/jobs/${job.id}`;
  const item = (file) => html`
    <li><${Download} path=${`${base}/artifacts/${file.name}`} name=${file.name} /> <span class="faint">${bytes(file.bytes)}</span></li>`;
  return html`
    <ul class="files">
      <li><${Download} path=${`${base}/bundle.zip`} name=${`${job.id}.zip`}>Everything, as a zip<//></li>
      ${files.map(item)}
    </ul>`;
}

function showPlace(place) {
  if (place === undefined) return;
  amend({ node: place });
  document.querySelector("section[aria-label=Graph]").scrollIntoView();
}

function Findings({ job, files, records, query }) {
  const { report } = job;
  const nodes = useMemo(() => new Nodes(records, report), [records]);
  const hasGraph = records.length > 0;
  const showNode = hasGraph ? (named) => showPlace(nodes.placesOf(named)[0]) : null;
  return html`
    ${report.quantization_loss.length > 0 && html`
      <${Section} title="Loss against the float model"><${Quantization} report=${report} query=${query} showNode=${showNode} /><//>`}
    ${report.diagnostics.length > 0 && html`
      <${Section} title="Diagnostics">
        <${Diagnostics} diagnostics=${report.diagnostics} showNode=${showNode} />
        ${report.repro && html`<${Reproducer} repro=${report.repro} />`}
      <//>`}
    ${report.accuracy && html`<${Section} title="Accuracy"><${Accuracy} job=${job} accuracy=${report.accuracy} /><//>`}
    ${report.cost && html`<${Section} title="Cost"><${Cost} cost=${report.cost} nodes=${nodes} query=${query} showNode=${showNode} /><//>`}
    ${report.inputs.length + report.outputs.length > 0 && html`<${Section} title="Inputs and outputs"><${Interface} report=${report} /><//>`}
    <${Section} title="Downloads"><${Downloads} job=${job} files=${files} /><//>
    ${files.some((file) => file.name === "benchmark.c") && html`<${Devices} job=${job} />`}
    ${report.verification.outputs.length > 0 && html`<${Section} title="Error by layer"><${ErrorPlot} report=${report} showNode=${showNode} /><//>`}
    ${hasGraph && html`<${Section} title="Graph"><${Graph} nodes=${nodes} query=${query} /><//>`}
    ${report.stages.some((stage) => stage.ir) && html`<${Section} title="IR"><${Ir} job=${job} query=${query} /><//>`}`;
}

export function JobPage({ id, query }) {
  const resource = useResource(`v1/jobs/${id}`, { refresh: (job) => (job.report ? null : SOON) });
  const results = useResource(resource.data?.report ? `v1/jobs/${id}/artifacts` : null, { read: readFiles });

  function page(job) {
    const findings = ({ files, nodes }) => html`<${Findings} job=${job} files=${files} records=${nodes} query=${query} />`;
    return html`
      <div role="status"><${Verdict} job=${job} /></div>
      <${Actions} job=${job} onChanged=${resource.reload} />
      ${job.report && html`<${Loaded} resource=${results}>${findings}<//>`}
      <${Section} title="Options"><${Options} job=${job} /><//>
      <${Section} title="Repeat it"><${Repeat} job=${job} /><//>`;
  }

  return html`<${Loaded} resource=${resource}>${page}<//>`;
}
