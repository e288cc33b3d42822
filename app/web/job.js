// One job: its stages while it runs, and then all that it found.

import { download, json, key, poll, post } from "./api.js";
import { diagnosticCards } from "./diagnostics.js";
import { bytes, faint, fill, h, precise, section, shape, table } from "./dom.js";
import { graphView } from "./graph.js";
import { irView } from "./ir.js";
import { costPlot, errorPlot } from "./plots.js";

const OUTSIDE_THE_MODEL = ["converter_crashed", "internal_error", "server_error", "worker_lost", "memory_limit", "time_limit"];

function verdict({ status, report }) {
  if (!report) return [status === "queued" ? "Waiting for a worker" : "Converting", "busy"];
  const check = report.verification;
  const ran = `Run on ${check.engine}, against ${check.reference}, with ${check.inputs} inputs.`;
  if (status === "cancelled") return ["Cancelled", "warn"];
  if (check.status === "failed") return ["Wrong results: do not deploy", "bad", ran];
  if (status === "succeeded") return check.status === "passed" ? ["Converted and verified", "good", ran] : ["Converted, not verified", "warn", check.reason];
  return [report.diagnostics.some((found) => OUTSIDE_THE_MODEL.includes(found.code)) ? "The conversion broke down" : "Refused", "bad"];
}

function verdictCard(job) {
  const [title, tone, detail] = verdict(job);
  const wrong = job.report?.first_wrong;
  const toneOf = (name, n) => (name === wrong?.stage ? "bad" : !job.report && n === job.stages.length - 1 ? "busy" : null);
  const stages = job.stages.map((name, n) => h("li", { class: toneOf(name, n) }, name, job.report && ` ${job.report.stages[n].seconds.toFixed(2)} s`));
  const where = [wrong?.node && `${wrong.op} "${wrong.node}"`, wrong?.stage && `stage ${wrong.stage}`, wrong?.pass_name && `pass ${wrong.pass_name}`].filter(Boolean).join(", ");
  return h(
    "div",
    { class: `card verdict ${tone}` },
    h("h1", null, title),
    h("p", null, `${job.model_name} → ${job.target}`, job.cached && " (from the cache)", job.batch_id && [", in ", h("a", { href: `#/batches/${job.batch_id}` }, "a batch")]),
    where && h("p", null, h("strong", null, wrong.is_first || !wrong.node ? "First wrong: " : "Already wrong: "), where),
    detail && faint(detail),
    h("ol", { class: "stages", "aria-label": "Stages" }, stages),
  );
}

function interfaceTable({ inputs, outputs, verification, constraints }) {
  const errors = new Map(verification.outputs.map((output) => [output.name, output]));
  const cells = (kind) => (info) => {
    const error = kind === "output" && errors.get(info.name);
    const type = info.artifact_dtype && info.artifact_dtype !== info.dtype ? `${info.dtype} as ${info.artifact_dtype}` : info.dtype;
    const share = error?.error_ratio != null && ` (${Math.ceil(error.error_ratio * 100).toLocaleString("en")}% of the tolerance)`;
    return [info.name, kind, type, shape(info.symbolic_shape ?? info.shape), error && [precise(error.max_abs_error), share]];
  };
  const rows = [...inputs.map(cells("input")), ...outputs.map(cells("output"))];
  return [table(["Tensor", "Role", "Type", "Shape", errors.size > 0 && "Largest error"], rows), constraints.length > 0 && faint(`Needs ${constraints.join(", ")}.`)];
}

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function curlLine(job) {
  const file = (field, name) => `-F ${quoted(`${field}=@"${name.replace(/["\\]/g, "\\$&")}"`)}`;
  const words = ["curl -sS", key.get() && '-H "Authorization: Bearer $LOWERDECK_API_KEY"', file("model", job.model_name), `-F target=${job.target}`];
  words.push(job.inputs_sha256 && file("inputs", "inputs.npz"), Object.keys(job.options).length > 0 && `--form-string ${quoted(`options=${JSON.stringify(job.options)}`)}`);
  return [...words, quoted(new URL("v1/jobs?wait=600", location).href)].filter(Boolean).join(" ");
}

async function findings(job) {
  const { report } = job;
  const base = `v1/jobs/${job.id}`;
  const files = (await json(`${base}/artifacts`)).artifacts.filter((file) => !file.name.startsWith("ir/"));
  const nodes = files.some((file) => file.name === "nodes.json") ? (await json(`${base}/artifacts/nodes.json`)).nodes : [];
  const graph = nodes.length > 0 && graphView(nodes, report);
  const hasRun = report.verification.outputs.length > 0;
  const links = files.map((file) => h("li", null, download(`${base}/artifacts/${file.name}`, file.name), h("span", { class: "faint" }, ` ${bytes(file.bytes)}`)));
  const repro = report.repro && faint(`repro.onnx has ${report.repro.nodes.length} of the nodes, and fails in the same way on repro.npz.`);
  return [
    report.diagnostics.length > 0 && section("Diagnostics", diagnosticCards(report.diagnostics, graph?.show), repro),
    hasRun && section("Error by layer", report.layers.length ? errorPlot(report, graph?.show) : faint("Convert with the option per_layer to see it.")),
    graph && section("Cost by layer", costPlot(nodes, graph.show)),
    graph && section("Graph", graph.element),
    report.inputs.length + report.outputs.length > 0 && section("Inputs and outputs", interfaceTable(report)),
    report.stages.some((stage) => stage.ir) && section("IR", irView(base, report)),
    section("Downloads", h("ul", { class: "files" }, h("li", null, download(`${base}/bundle.zip`, `${job.id}.zip`, "Everything, as a zip")), links)),
    section("Repeat it", h("pre", { class: "command" }, curlLine(job))),
  ];
}

export async function jobPage(page, signal, id) {
  const cancel = h("button", { type: "button", onclick: () => post(`v1/jobs/${id}/cancel`) }, "Cancel");
  const [top, rest] = [h("div", { role: "status" }), h("div")];
  fill(page, top, rest);
  let shown;
  await poll(`v1/jobs/${id}`, signal, async (job) => {
    if (shown !== (shown = `${job.status} ${job.stages}`)) fill(top, verdictCard(job));
    if (job.report) fill(rest, await findings(job));
    else if (!cancel.isConnected) fill(rest, cancel);
    return job.report;
  });
}
