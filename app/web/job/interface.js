// A job's inputs and outputs, with each output's error.

import { decibels, precise, shape, whole } from "../format.js";
import { html } from "../view.js";
import { Table } from "../widgets.js";

const byName = (items) => new Map(items.map((item) => [item.name, item]));

function typeOf({ dtype, artifact_dtype: stored }) {
  return stored && stored !== dtype ? `${dtype} as ${stored}` : dtype;
}

function Difference({ of }) {
  const figures = [
    of.error_ratio != null && `${whole(Math.ceil(of.error_ratio * 100))}% of the tolerance`,
    of.snr_db != null && decibels(of),
    of.cosine != null && `cosine ${of.cosine.toFixed(6)}`,
    of.top1_agreement != null && `top-1 ${Number((of.top1_agreement * 100).toFixed(1))}%`,
  ];
  const known = figures.filter(Boolean).join(", ");
  return html`${precise(of.max_abs_error)} ${known && html`<span class="faint">(${known})</span>`}`;
}

export function Interface({ report }) {
  const errors = byName(report.verification.outputs);
  const withRole = (role) => (tensor) => ({ ...tensor, role });
  const difference = ({ name, role }) => role === "output" && errors.has(name) && html`<${Difference} of=${errors.get(name)} />`;
  const columns = {
    Tensor: (tensor) => tensor.name,
    Role: (tensor) => tensor.role,
    Type: typeOf,
    Shape: (tensor) => shape(tensor.symbolic_shape ?? tensor.padded_shape ?? tensor.shape),
    [report.quantization_loss.length ? "Error against the quantized model" : "Largest error"]: errors.size > 0 && difference,
  };
  return html`
    <${Table} columns=${columns} items=${[...report.inputs.map(withRole("input")), ...report.outputs.map(withRole("output"))]} />
    ${report.constraints.length > 0 && html`<p class="faint">Needs ${report.constraints.join(", ")}.</p>`}`;
}
