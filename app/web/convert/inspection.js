// Has a worker read the model, and shows what it found.

import { withQuery } from "../address.js";
import { getJson } from "../api.js";
import { Diagnostics } from "../diagnostics.js";
import { shape } from "../format.js";
import { useResource, useSettled } from "../loading.js";
import { html, useRef } from "../view.js";
import { ActionButton, Table } from "../widgets.js";

const TYPING_MILLISECONDS = 600;
const LONG_POLL_SECONDS = 5;
const SHOWN_INPUTS = 8;

// Inspects the model again whenever the options change, and keeps the last description meanwhile.
export function useInspection(id, options) {
  const path = withQuery(`v1/models/${encodeURIComponent(id)}`, {
    options: useSettled(JSON.stringify(options), TYPING_MILLISECONDS),
  });
  const resource = useResource(`${path}&wait=${LONG_POLL_SECONDS}`, { refresh: (model) => (model.status === "inspecting" ? 0 : null) });
  const description = useRef();
  description.current = resource.data?.description ?? description.current;

  async function retry() {
    await getJson(`${path}&retry=true`);
    resource.reload();
  }

  return { ...resource, description: description.current, retry };
}

export function InspectionState({ inspection }) {
  if (inspection.error) return html`<p class="card bad" role="alert">${inspection.error.message}</p>`;
  if (inspection.data?.status === "ready") return null;
  if (inspection.data?.status === "unreadable") {
    return html`<${Diagnostics} diagnostics=${inspection.data.diagnostics} /><${ActionButton} does=${inspection.retry}>Inspect again<//>`;
  }
  if (inspection.description) return null;
  return html`<p class="faint">Waiting for a worker to inspect it…</p><progress aria-label="Inspection" />`;
}

export function ModelFacts({ model, isLanguageModel }) {
  const operators = Object.entries(model.operators).map(([name, count]) => `${count} ${name}`);
  const columns = { Input: (input) => input.name, Type: (input) => input.dtype, Shape: (input) => shape(input.shape) };
  const table = html`<${Table} columns=${columns} items=${model.inputs} />`;
  const hasCache = model.inputs.some((input) => input.name.includes("past_key"));
  return html`
    ${model.inputs.length > SHOWN_INPUTS ? html`<details><summary>${model.inputs.length} inputs</summary>${table}</details>` : table}
    ${model.entry_points.length > 0 && html`<p>The bundle will have the entry points ${model.entry_points.join(", ")}.</p>`}
    <p class="faint">${model.format}${model.quantization.length > 0 && `, quantized (${model.quantization.join(", ")})`}: ${operators.join(", ")}</p>
    ${hasCache && !isLanguageModel && html`<p class="card busy">This model has a KV cache. With llm ticked, the bundle keeps it, and needs no sizes.</p>`}`;
}
