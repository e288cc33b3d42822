// Drop a model, see what it needs, and convert it.

import { address, amend, go, withQuery } from "../address.js";
import { formData, getJson, post, postJson } from "../api.js";
import { Diagnostics } from "../diagnostics.js";
import { shape } from "../format.js";
import { Loaded, useAction, useResource, useSettled } from "../loading.js";
import { html, useMemo, useRef, useState } from "../view.js";
import { ActionButton, Link, Section, Table } from "../widgets.js";
import { packed, packedFolder, packedSamples } from "./archive.js";
import { OptionFields, SizeFields } from "./fields.js";
import { ALL, chosenOptions, chosenSizes, optionsByScope } from "./options.js";
import { chosenTargets, Targets } from "./targets.js";
import { DropZone, FileInput, useUpload } from "./uploads.js";

const TYPING_MILLISECONDS = 600;
const LONG_POLL_SECONDS = 5;

// Inspects the model again whenever the options change, and keeps the last description meanwhile.
function useInspection(id, options) {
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

function InspectionState({ inspection }) {
  if (inspection.error) return html`<p class="card bad" role="alert">${inspection.error.message}</p>`;
  if (inspection.data?.status === "ready") return null;
  if (inspection.data?.status === "unreadable") {
    return html`<${Diagnostics} diagnostics=${inspection.data.diagnostics} /><${ActionButton} does=${inspection.retry}>Inspect again<//>`;
  }
  return !inspection.description && html`<p class="faint">Waiting for a worker to inspect it…</p><progress aria-label="Inspection" />`;
}

function ModelFacts({ model }) {
  const operators = Object.entries(model.operators).map(([name, count]) => `${count} ${name}`);
  const columns = { Input: (input) => input.name, Type: (input) => input.dtype, Shape: (input) => shape(input.shape) };
  return html`
    <${Table} columns=${columns} items=${model.inputs} />
    <p class="faint">${model.format}${model.quantization.length > 0 && `, quantized (${model.quantization.join(", ")})`}: ${operators.join(", ")}</p>`;
}

function Samples({ query, upload }) {
  const forget = () => amend({ inputs: null, inputs_name: null });
  const send = (files) => upload.send(packedSamples(files));
  return html`
    <div class="fields">
      <label for="samples">Sample inputs</label>
      <span>
        ${query.inputs && html`<p>${query.inputs_name} <${Link} onClick=${forget}>Remove<//></p>`}
        <${FileInput} id="samples" multiple onFiles=${send} />
        <label>or a folder <${FileInput} webkitdirectory onFiles=${send} /></label>
      </span>
      <span class="faint">Images (with the option preprocess), WAV files, texts or arrays: as files, a folder, an archive or an .npz. A folder for each class gives the accuracy. Without samples, the result is verified on seeded random inputs.</span>
    </div>
    ${upload.progress}`;
}

// Starts a batch for several targets, or else a single job, which the queue runs ahead of batches.
async function start(query, chosen, common, own) {
  const { model: id, name, inputs: inputsId } = query;
  if (chosen.length > 1) {
    const models = [{ id, name, inputs_id: inputsId, options: { ...common, ...own } }];
    return `batches/${(await postJson("v1/batches", { name, models, targets: chosen })).id}`;
  }
  const [target] = chosen;
  const options = JSON.stringify({ ...common, ...own[target] });
  return `jobs/${(await post("v1/jobs", formData({ model_id: id, model_name: name, inputs_id: inputsId, target, options }))).id}`;
}

function sizeFallback(query, chosen, own) {
  if (query.inputs) return "Blank: as in the samples.";
  return chosen.length > 0 && chosen.every((name) => own[name].dynamic) ? "Blank: it stays open." : null;
}

function Form({ query, targets }) {
  const scopes = useMemo(() => optionsByScope(targets), [targets]);
  const common = { ...chosenSizes(query), ...chosenOptions(query, ALL, scopes.get(ALL)) };
  const inspection = useInspection(query.model, common);
  const model = inspection.description;
  const chosen = chosenTargets(query, targets, model);
  const own = Object.fromEntries(chosen.map((name) => [name, chosenOptions(query, name, scopes.get(name))]));
  const samples = useUpload("v1/inputs", "inputs", (stored, file) => amend({ inputs: stored.id, inputs_name: file.name }));

  const convert = useAction(async () => {
    if (!chosen.length) throw new Error("Tick at least one target.");
    if (samples.progress) throw new Error("The sample inputs are still being uploaded.");
    go(await start(query, chosen, common, own));
  });

  // The options also show if the model is unreadable, since an option may be the cause or the cure.
  const isAmbiguous = inspection.data?.diagnostics.some((found) => found.code === "ambiguous_archive");
  const hasOptions = useRef(false);
  const hasFailed = inspection.error || inspection.data?.status === "unreadable";
  hasOptions.current ||= Boolean(model || isAmbiguous || (hasFailed && Object.keys(common).length));
  const settings = hasOptions.current && html`
    <${Section} title="Targets"><${Targets} ...${{ targets, model, scopes, chosen, query }} /><//>
    <${Section} title="Options">
      <${Samples} query=${query} upload=${samples} />
      <${OptionFields} scope=${ALL} options=${scopes.get(ALL)} query=${query} />
    <//>
    <div class="submit">
      <button class="primary" aria-busy=${convert.isBusy}>Convert</button>
      <span class="faint">${chosen.length > 0 && `for ${chosen.join(", ")}`}</span>
    </div>`;

  return html`
    <form onSubmit=${convert.run}>
      <${Section} title=${query.name ?? "The model"}>
        ${model && html`<${ModelFacts} model=${model} /><${SizeFields} bounds=${common.max_dims} model=${model} query=${query} fallback=${sizeFallback(query, chosen, own)} />`}
        <${InspectionState} inspection=${inspection} />
      <//>
      ${settings}
    </form>`;
}

export function ConvertPage({ query }) {
  const known = useResource("v1/targets");
  const [uploads, setUploads] = useState(0);

  // A new version of the same file keeps the form. Another model starts with an empty one.
  const model = useUpload("v1/models?describe=false", "model", (stored, file) => {
    const kept = address.value.query.name === file.name ? address.value.query : {};
    go("", { ...kept, model: stored.id, name: file.name });
    setUploads((count) => count + 1);
  });

  const form = ({ targets }) => html`<${Form} key=${`${query.model} ${uploads}`} query=${query} targets=${targets} />`;
  return html`
    <h1>Convert a model</h1>
    <${DropZone} onFiles=${(files) => model.send(packed(files))}>
      Drop a model here: ONNX, TFLite, StableHLO or TOSA. If its weights are in other files, drop them with it, or as a zip or tar.
    <//>
    <p><label>Or choose the folder of an export <${FileInput} webkitdirectory onFiles=${(files) => model.send(packedFolder(files))} /></label></p>
    ${model.progress || (query.model && html`<${Loaded} resource=${known}>${form}<//>`)}`;
}
