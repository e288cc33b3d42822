// Shows the results from the phones and boards of the job's owner.

import { decibels } from "../format.js";
import { LATER, Loaded, useResource } from "../loading.js";
import { html } from "../view.js";
import { Badge, Section, Table, Time } from "../widgets.js";

const milliseconds = (ms) => `${ms.toFixed(3)} ms`;

function worstOutput({ outputs }) {
  const worst = outputs.toSorted((a, b) => (a.snr_db ?? Infinity) - (b.snr_db ?? Infinity))[0];
  return worst ? decibels(worst) : "";
}

const SUMMARY = {
  Device: (check) => check.device,
  Accelerator: (check) => check.verification.device.accelerator,
  Verdict: ({ verification }) => html`<${Badge} tone=${verification.status === "passed" ? "good" : "bad"}>${verification.status}<//>`,
  "Signal to error": (check) => worstOutput(check.verification),
  Latency: (check) => milliseconds(check.verification.device.latency_ms),
  Checked: (check) => html`<${Time} at=${check.checked_at} />`,
};

function KernelTimes({ check }) {
  const kernels = check.verification.device.kernels.toSorted((a, b) => b.ms - a.ms);
  const columns = { Kernel: (kernel) => kernel.name, Time: (kernel) => milliseconds(kernel.ms) };
  return html`<details><summary>Kernels on ${check.device}, slowest first</summary><${Table} columns=${columns} items=${kernels} /></details>`;
}

export function Devices({ job }) {
  const resource = useResource(`v1/jobs/${job.id}/device-checks`, { refresh: () => LATER });
  const server = new URL(".", document.baseURI).href;

  function content({ checks }) {
    return html`
      ${checks.length > 0 && html`<${Table} columns=${SUMMARY} items=${checks} />`}
      ${checks.map((check) => html`<${KernelTimes} key=${check.device} check=${check} />`)}
      <p class="faint">To add yours, unpack the zip and run <code>lowerdeck verify MODEL DIR --device adb --server ${server} --job ${job.id}</code></p>`;
  }

  return html`<${Section} title="On your devices"><${Loaded} resource=${resource}>${content}<//><//>`;
}
