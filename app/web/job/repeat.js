// Shows a job's options, and commands that repeat the job.

import { secret } from "../api.js";
import { wasPacked } from "../convert/archive.js";
import { html } from "../view.js";

const quoted = (text) => (/^[\w.,=/:-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);
const commandOf = (words) => words.filter(Boolean).join(" ");
const inputsName = (job) => job.inputs_sha256 && (job.inputs_name ?? "inputs.npz");
const asPath = (name) => (name.startsWith("-") ? `./${name}` : name);

function curlCommand(job) {
  const file = (field, name) => `-F ${quoted(`${field}=@"${name.replace(/["\\]/g, "\\$&")}"`)}`;
  return commandOf([
    "curl -sS",
    secret.value && '-H "Authorization: Bearer $LOWERDECK_API_KEY"',
    file("model", job.model_name),
    `-F target=${job.target}`,
    inputsName(job) && file("inputs", inputsName(job)),
    Object.keys(job.options).length > 0 && `--form-string ${quoted(`options=${JSON.stringify(job.options)}`)}`,
    quoted(new URL("v1/jobs?wait=600", location).href),
  ]);
}

function localCommand(job) {
  return commandOf([
    `lowerdeck convert ${quoted(asPath(job.model_name))} --target ${job.target} --out out`,
    inputsName(job) && `--inputs ${quoted(asPath(inputsName(job)))}`,
    ...Object.entries(job.options).map(([name, value]) => `--option ${quoted(`${name}=${JSON.stringify(value)}`)}`),
  ]);
}

export function Repeat({ job }) {
  return html`
    <pre class="command">${curlCommand(job)}</pre>
    <pre class="command">${localCommand(job)}</pre>
    ${wasPacked(job.model_name) && html`<p class="faint">If you dropped several files, first pack them: <code>tar -cf ${quoted(job.model_name)} FILES</code></p>`}`;
}

function OptionList({ options }) {
  return html`<dl>${Object.entries(options).map(([name, value]) => html`<dt>${name}</dt><dd><code>${JSON.stringify(value)}</code></dd>`)}</dl>`;
}

export function Options({ job }) {
  const effective = job.report?.options ?? {};
  return html`
    ${Object.keys(job.options).length > 0 ? html`<${OptionList} options=${job.options} />` : html`<p class="faint">None were given.</p>`}
    ${inputsName(job) && html`<p>Sample inputs: ${inputsName(job)}</p>`}
    ${Object.keys(effective).length > 0 && html`<details><summary>All options, including defaults</summary><${OptionList} options=${effective} /></details>`}`;
}
