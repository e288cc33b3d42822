// The form for a stored model: its sizes, the targets and the options.

import { amend, go } from "../address.js";
import { formData, post, postJson } from "../api.js";
import { useAction } from "../loading.js";
import { html, useMemo, useRef } from "../view.js";
import { Link, Section } from "../widgets.js";
import { OptionFields } from "./fields.js";
import { ARCHIVE_SUFFIX } from "./files.js";
import { InspectionState, ModelFacts, useInspection } from "./inspection.js";
import { ALL, chosenOptions, chosenSizes, optionsByScope, SAMPLES_LABEL } from "./options.js";
import { SizeFields } from "./sizes.js";
import { chosenTargets, Targets } from "./targets.js";
import { FileInput } from "./uploads.js";

const BAD_FILE = ["empty_file", "git_lfs_pointer", "unreadable_file", "missing_external_data"]; // No option helps.

function Samples({ query, samples }) {
  const forget = () => amend({ inputs: null, inputs_name: null });
  return html`
    <div class="fields">
      <label for="samples">${SAMPLES_LABEL}</label>
      <span>
        ${query.inputs && html`<p>${query.inputs_name} <${Link} onClick=${forget}>Remove<//></p>`}
        <${FileInput} id="samples" multiple onFiles=${samples.send} />
        <label>or a folder <${FileInput} webkitdirectory onFiles=${samples.send} /></label>
      </span>
      <span class="faint">Images (with the option preprocess), WAV files, texts or arrays: as files, a folder, an archive or an .npz. A folder for each class gives the accuracy. Without samples, the result is verified on seeded random inputs.</span>
    </div>
    ${samples.progress}`;
}

// Starts a batch for several targets, or else a single job, which the queue runs ahead of batches.
async function start({ id, name, inputsId, chosen, common, own }, headers) {
  if (chosen.length > 1) {
    const models = [{ id, name, inputs_id: inputsId, options: { ...common, ...own } }];
    return `batches/${(await postJson("v1/batches", { name, models, targets: chosen }, { headers })).id}`;
  }
  const [target] = chosen;
  const options = JSON.stringify({ ...common, ...own[target] });
  const fields = formData({ model_id: id, model_name: name, inputs_id: inputsId, target, options });
  return `jobs/${(await post("v1/jobs", fields, { headers })).id}`;
}

// Returns a key that lasts until the request changes, so that a retry after a lost answer starts no second job.
// crypto.randomUUID would need HTTPS.
const useIdempotencyKey = (request) => useMemo(() => crypto.getRandomValues(new Uint32Array(4)).join("-"), [JSON.stringify(request)]);

function sizeFallback(query, { chosen, common, own }) {
  if (common.llm) return "With llm, give it only if an error asks for it.";
  if (chosen.length > 0 && chosen.every((name) => own[name].dynamic)) return "Blank: it stays open.";
  return query.inputs ? "Blank: as in the samples." : null;
}

// Adds to the options' schemas what this model and the other fields say of them.
function optionsForModel(options, model, { quantize, llm }, hasSamples) {
  const calibrates = quantize && quantize !== "w4" && !llm;
  const further = {
    signature: model?.signatures.length > 1 && { listOf: [...model.signatures, "*"] },
    quantize: calibrates && !hasSamples && { refusal: `${quantize} is calibrated on real data. Add some under "${SAMPLES_LABEL}".` },
  };
  return options.map((option) => ({ ...option, ...further[option.name] }));
}

export function Form({ query, targets, samples }) {
  const scopes = useMemo(() => optionsByScope(targets), [targets]);
  const common = { ...chosenSizes(query), ...chosenOptions(query, ALL, scopes.get(ALL)) };
  const inspection = useInspection(query.model, common);
  const model = inspection.description;
  const chosen = chosenTargets(query, targets, model);
  const own = Object.fromEntries(chosen.map((name) => [name, chosenOptions(query, name, scopes.get(name))]));
  const request = { id: query.model, name: query.name, inputsId: query.inputs, chosen, common, own };
  const key = useIdempotencyKey(request);

  const convert = useAction(async () => {
    if (!chosen.length) throw new Error("Tick at least one target.");
    if (samples.progress) throw new Error("The sample inputs are still being uploaded.");
    go(await start(request, { "Idempotency-Key": key }));
  });

  // The options also show if the model is unreadable, since an option may be the cause or the cure.
  const hasOptions = useRef(false);
  const hasFailed = inspection.error || inspection.data?.status === "unreadable";
  const mayBeCured = inspection.data?.diagnostics.some((found) => !BAD_FILE.includes(found.code));
  hasOptions.current ||= Boolean(model || mayBeCured || (hasFailed && Object.keys(common).length));

  const options = optionsForModel(scopes.get(ALL), model, common, query.inputs || samples.progress);
  // These options choose what is read, and so come before the sizes.
  const isFirst = { archive_member: ARCHIVE_SUFFIX.test(query.name), signature: model?.signatures.length > 1, llm: true };
  const { first, later } = Object.groupBy(options, ({ name }) => (isFirst[name] ? "first" : "later"));
  const settings = hasOptions.current && html`
    <${Section} title="Targets"><${Targets} ...${{ targets, model, scopes, chosen, query }} /><//>
    <${Section} title="Options">
      <${Samples} query=${query} samples=${samples} />
      <${OptionFields} scope=${ALL} options=${later} query=${query} />
    <//>
    <div class="submit">
      <button class="primary" aria-busy=${convert.isBusy}>Convert</button>
      <span class="faint">${chosen.length > 0 && `for ${chosen.join(", ")}`}</span>
      ${model && !hasFailed && inspection.data?.status !== "ready" && html`<span class="faint">Inspecting…</span>`}
    </div>`;

  return html`
    <form onSubmit=${convert.run}>
      <${Section} title=${query.name ?? "The model"}>
        ${model && html`<${ModelFacts} model=${model} isLanguageModel=${common.llm} />`}
        ${hasOptions.current && html`<${OptionFields} scope=${ALL} options=${first} query=${query} />`}
        ${model && html`<${SizeFields} model=${model} query=${query} fallback=${sizeFallback(query, request)} isLanguageModel=${common.llm} />`}
        <${InspectionState} inspection=${inspection} />
      <//>
      ${settings}
    </form>`;
}
