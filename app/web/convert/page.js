// Drop a model, see what it needs, and convert it.

import { address, amend, go } from "../address.js";
import { counted } from "../format.js";
import { Loaded, useResource } from "../loading.js";
import { notice } from "../notices.js";
import { html, useRef, useState } from "../view.js";
import { Link } from "../widgets.js";
import { packedModel, packedSamples } from "./archive.js";
import { areCompanions, isModel, splitModelAndSamples, withCompanions } from "./files.js";
import { Form } from "./form.js";
import { DropZone, FileInput, useUpload } from "./uploads.js";

// Uploads what is dropped: a model, its samples, or files that complete the model.
function useFiles() {
  const [stored, setStored] = useState({ count: 0 }); // The last upload, and the settings that it displaced.
  const sending = useRef({}); // The model's files, and what its form keeps.

  const samples = useUpload("v1/inputs", "inputs", ({ id }, file) => amend({ inputs: id, inputs_name: file.name }));
  const model = useUpload("v1/models?describe=false", "model", ({ id }, file) => {
    const { model: lastId, name, inputs, inputs_name: inputsName, ...settings } = address.value.query;
    const keepsAll = sending.current.completes || id === lastId;
    const ownSamples = keepsAll || sending.current.hasSamples || !lastId ? { inputs, inputs_name: inputsName } : null;
    const displaced = keepsAll ? {} : { ...settings, ...(inputs && !ownSamples && { inputs, inputs_name: inputsName }) };
    sending.current.id = id;
    go("", { ...(keepsAll && settings), ...ownSamples, model: id, name: file.name });
    setStored(({ count }) => ({ count: count + 1, id, earlier: Object.keys(displaced).length > 0 && { name, displaced } }));
  });

  function sendSamples(files) {
    sending.current.hasSamples = true;
    samples.send(packedSamples(files));
  }

  function sendModel(files) {
    const [last, shownId] = [sending.current, address.value.query.model];
    if (!areCompanions(files) || !(shownId || model.progress)) {
      if (shownId) samples.stop();
      sending.current = { files };
    } else if (last.files?.some(isModel) && (model.progress || last.id === shownId)) {
      sending.current = { ...last, files: withCompanions(last.files, files), completes: last.completes || !model.progress };
    } else {
      notice.set({ text: `${files[0].name} is not a model. Drop it together with the model that it belongs to.`, isError: true });
      return;
    }
    model.send(packedModel(sending.current.files));
  }

  function take(files) {
    const found = splitModelAndSamples(files);
    if (found.model.length) sendModel(found.model);
    if (found.samples.length) sendSamples(found.samples);
    sending.current.unused ??= found.unused;
  }

  function reuse() {
    amend(stored.earlier.displaced);
    setStored({ ...stored, earlier: null });
  }

  const isShown = stored.id === address.value.query.model;
  return {
    take,
    reuse,
    progress: model.progress,
    samples: { send: sendSamples, progress: samples.progress, unused: (isShown && sending.current.unused) || [] },
    count: stored.count,
    earlier: isShown && stored.earlier,
  };
}

export function ConvertPage({ query }) {
  const known = useResource("v1/targets");
  const { take, reuse, progress, samples, count, earlier } = useFiles();
  const form = ({ targets }) => html`
    ${earlier && html`<p class="faint">This is another file, so the form starts empty. <${Link} onClick=${reuse}>Use the settings of the previous ${earlier.name}<//></p>`}
    ${samples.unused.length > 0 && !query.inputs && html`
      <p class="card warn">
        The model's folder has ${counted(samples.unused.length, "file")} that may be samples, such as ${samples.unused[0].name}.
        ${" "}<${Link} onClick=${() => samples.send(samples.unused)}>Use as sample inputs<//>
      </p>`}
    <${Form} key=${`${query.model} ${count}`} ...${{ query, targets, samples }} />`;
  const waitingSamples = samples.progress || (query.inputs && html`<p class="card">${query.inputs_name} will be the sample inputs. Now drop the model.</p>`);
  return html`
    <h1>Convert a model</h1>
    <${DropZone} onFiles=${take}>
      Drop a model here: ONNX, TFLite, StableHLO or TOSA, as files, a folder, a zip or a tar. Its weights and sample inputs may come with it, or later.
    <//>
    <p><label>Or choose the folder of an export <${FileInput} webkitdirectory onFiles=${take} /></label></p>
    ${progress || (query.model ? html`<${Loaded} resource=${known}>${form}<//>` : waitingSamples)}`;
}
