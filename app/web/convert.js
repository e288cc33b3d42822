// Drop a model, see what it needs, and convert it.

import { form, json, poll, post, upload } from "./api.js";
import { diagnosticCards } from "./diagnostics.js";
import { badge, bytes, faint, fill, h, problem, section, shape, table } from "./dom.js";

export function convertPage(page, signal) {
  const details = h("div", { "aria-live": "polite" });
  let latest;

  async function open(file) {
    if (!file) return;
    const mine = (latest = fill(details, h("div")).firstChild);
    const bar = h("progress", { value: 0, "aria-label": "Upload" });
    fill(mine, faint(`Uploading ${file.name} (${bytes(file.size)})`), bar);
    try {
      const { id } = await upload("v1/models?describe=false", form({ model: file }), (share) => (bar.value = share));
      await describe(mine, { id, name: file.name }, "");
    } catch (error) {
      fill(mine, problem(error));
    }
  }

  async function describe(mine, stored, member) {
    fill(mine, faint("Waiting for a worker to inspect it…"), h("progress", { "aria-label": "Inspection" }));
    const query = new URLSearchParams({ wait: 5, ...(member && { archive_member: member }) });
    await poll(`v1/models/${stored.id}?${query}`, signal, async (model) => {
      if (model.status === "ready") fill(mine, settings(stored, model.description, member, (await json("v1/targets")).targets));
      if (model.status === "unreadable") {
        const field = h("input", { required: true });
        const again = (event) => (event.preventDefault(), describe(mine, stored, field.value));
        const asks = member || model.diagnostics[0].code === "ambiguous_archive";
        fill(mine, diagnosticCards(model.diagnostics), asks && h("form", { onsubmit: again }, h("label", null, "File in the archive ", field, " ", h("button", null, "Inspect"))));
      }
      return model.status !== "inspecting" || latest !== mine;
    });
  }

  const hover = (isOver) => (event) => (event.preventDefault(), drop.classList.toggle("over", isOver));
  const drop = h(
    "label",
    { class: "drop", ondragover: hover(true), ondragleave: hover(false), ondrop: (event) => (hover(false)(event), open(event.dataTransfer.files[0])) },
    "Drop a model here: ONNX, StableHLO or TOSA, alone or in a zip or tar with its weights.",
    h("input", { type: "file", onchange: (event) => open(event.target.files[0]) }),
  );
  fill(page, h("h1", null, "Convert a model"), drop, details);
}

function targetChoice(target, outlook, isFirst) {
  const box = h("input", { type: "checkbox", name: "target", value: target.name, checked: isFirst });
  const verdict = outlook.convertible ? badge("takes it", "good") : badge("refuses it", "bad");
  return [h("label", null, box, " ", h("strong", null, target.name), " ", verdict, " ", h("span", { class: "faint" }, target.description)), diagnosticCards(outlook.blockers)];
}

function settings(stored, model, member, targets) {
  const leading = new Set(model.inputs.map((input) => input.shape?.[0]));
  const dims = model.unbound_dimensions.map((name) => [name, h("input", { type: "number", min: 1, value: leading.has(name) ? 1 : null })]);
  const shapes = model.needs_input_shapes.map((name) => [name, h("input", { pattern: "[0-9, ]*", placeholder: model.assumed_shapes[name]?.join(", ") })]);
  const perLayer = h("input", { type: "checkbox" });
  const samples = h("input", { type: "file", accept: ".npz" });
  const extra = h("textarea", { rows: 2, placeholder: '{"cut_outputs": ["boxes"], "adreno": {"precision": "fp16"}}' });
  const outcome = h("div");
  const given = (fields, parse) => Object.fromEntries(fields.filter(([, field]) => field.value).map(([name, field]) => [name, parse(field.value)]));

  async function convert(event) {
    event.preventDefault();
    try {
      const chosen = new FormData(event.target).getAll("target");
      if (!chosen.length) throw new Error("Choose at least one target.");
      const bound = { dims: given(dims, Number), input_shapes: given(shapes, (text) => text.match(/\d+/g)?.map(Number) ?? []) };
      const options = Object.fromEntries(Object.entries(bound).filter(([, sizes]) => Object.keys(sizes).length));
      Object.assign(options, perLayer.checked && { per_layer: true }, member && { archive_member: member }, JSON.parse(extra.value || "{}"));
      const inputs = samples.files[0] && (await post("v1/inputs", form({ inputs: samples.files[0] })));
      const body = { name: stored.name, models: [{ ...stored, inputs_id: inputs?.id, options }], targets: chosen };
      location.hash = chosen.length > 1 ? await startBatch(body) : await startJob(body, targets);
    } catch (error) {
      fill(outcome, problem(error));
    }
  }

  const operators = Object.entries(model.operators).map(([name, count]) => `${count} ${name}`);
  const first = targets.find((target) => model.targets[target.name].convertible);
  return h(
    "form",
    { onsubmit: convert },
    section(
      stored.name,
      table(["Input", "Type", "Shape"], model.inputs.map((input) => [input.name, input.dtype, shape(input.shape)])),
      faint(`${model.format}${model.quantization.length ? `, quantized (${model.quantization.join(", ")})` : ""}: ${operators.join(", ")}`),
      dims.map(([name, field]) => h("label", null, `Dimension ${name} `, field)),
      shapes.map(([name, field]) => h("label", null, `Shape of ${name} `, field)),
    ),
    section("Targets", targets.map((target) => targetChoice(target, model.targets[target.name], target === first))),
    section(
      "Options",
      h("label", null, perLayer, " Measure the error at every layer"),
      h("label", null, "Sample inputs (.npz) ", samples),
      h("label", null, "More options, as JSON", extra),
    ),
    outcome,
    h("button", { class: "primary" }, "Convert"),
  );
}

async function startBatch(body) {
  return `#/batches/${(await post("v1/batches", new Blob([JSON.stringify(body)], { type: "application/json" }))).id}`;
}

// A single job goes ahead of all batches.
async function startJob({ models: [model], targets: [target] }, targets) {
  const common = Object.entries(model.options).filter(([name]) => !targets.some((known) => known.name === name));
  const options = JSON.stringify({ ...Object.fromEntries(common), ...model.options[target] });
  return `#/jobs/${(await post("v1/jobs", form({ model_id: model.id, inputs_id: model.inputs_id, target, options }))).id}`;
}
