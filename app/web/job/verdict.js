// Summarizes a job's outcome.

import { link } from "../address.js";
import { counted, decibels, isUnverified, precise } from "../format.js";
import { html } from "../view.js";
import { lossRows, textLoss } from "./quantization.js";

const OUTSIDE_THE_MODEL = ["converter_crashed", "internal_error", "server_error", "worker_lost", "memory_limit", "time_limit"];
const SHOWN_LOSSES = 3;

function howChecked({ verification: check, quantization_loss: losses }) {
  const reference = losses.length > 0 ? `the quantized model on ${check.reference}` : check.reference;
  const inputs = check.prompt_tokens
    ? `${counted(check.prompt_tokens, "token")} of a prompt and ${check.decoded_tokens} decoded`
    : counted(check.samples - check.added_samples || 1, `${check.inputs} sample`) + (check.added_samples ? ` and ${check.added_samples} seeded` : "");
  return `Run on ${check.engine}, against ${reference}, with ${inputs}.`;
}

function outcome({ status, report }) {
  if (!report) return { title: status === "queued" ? "Waiting for a worker" : "Converting", tone: "busy" };
  const check = report.verification;
  if (status === "cancelled") return { title: "Cancelled", tone: "warn" };
  if (check.status === "failed") return { title: "Wrong results: do not deploy", tone: "bad", detail: howChecked(report) };
  if (status === "succeeded" && check.status === "passed") return { title: "Converted and verified", tone: "good", detail: howChecked(report) };
  if (status === "succeeded" || isUnverified(check.status)) return { title: "Converted, not verified", tone: "warn", detail: check.reason };
  const errors = report.diagnostics.filter((found) => found.severity === "error");
  if (errors.some((found) => found.code === "quantization_loss")) return { title: "Quantizing loses too much", tone: "bad" };
  const hasBrokenDown = report.diagnostics.some((found) => OUTSIDE_THE_MODEL.includes(found.code));
  return { title: hasBrokenDown ? "The conversion did not finish" : "Refused", tone: "bad" };
}

// Shows the loss from the option `quantize`, which is usually far above the conversion's own error.
function Loss({ report: { quantization_loss: losses, quantization: done } }) {
  const rows = lossRows(losses);
  const worst = rows.toSorted((a, b) => (a.snr_db ?? Infinity) - (b.snr_db ?? Infinity)).slice(0, SHOWN_LOSSES);
  const texts = worst.map((loss) => `${loss.name} is off by up to ${precise(loss.max_abs_error)} (${decibels(loss)})`);
  const onSamples = done?.held_out_samples ? `, on ${counted(done.held_out_samples, done.calibration_samples ? "held-out sample" : "sample")}` : "";
  const stated = losses[0].text ? textLoss(losses[0]) : `${texts.join("; ")}${onSamples}${rows.length > worst.length ? "; more below" : ""}`;
  return html`<p><strong>Loss against the uploaded model: </strong>${stated}.</p>`;
}

// Shows how far a language model's predictions are from the float model's, if its activations are float16.
function Divergence({ kl }) {
  const weights = kl.weights_alone > 0 ? ` The quantized weights alone give ${precise(kl.weights_alone)}.` : "";
  return html`<p><strong>KL divergence of the artifact from the float model: </strong>${precise(kl.artifact)}, on ${counted(kl.tokens, "token")}.${weights}</p>`;
}

function FirstWrong({ wrong }) {
  const parts = [wrong.node && `${wrong.op} "${wrong.node}"`, wrong.stage && `stage ${wrong.stage}`, wrong.pass_name && `pass ${wrong.pass_name}`];
  const where = parts.filter(Boolean).join(", ");
  return where && html`<p><strong>${wrong.is_first || !wrong.node ? "First wrong: " : "Already wrong: "}</strong>${where}</p>`;
}

function Stages({ job: { stages, report } }) {
  function stage(name, place) {
    if (!report) return html`<li class=${place === stages.length - 1 ? "busy" : null}>${name}</li>`;
    const seconds = report.stages[place]?.seconds;
    return html`<li class=${name === report.first_wrong?.stage ? "bad" : null}>${name}${seconds != null && ` ${seconds.toFixed(2)} s`}</li>`;
  }
  return html`<ol class="stages" aria-label="Stages">${stages.map(stage)}</ol>`;
}

export function Verdict({ job }) {
  const { title, tone, detail } = outcome(job);
  return html`
    <div class="card verdict ${tone}">
      <h1>${title}</h1>
      <p>
        ${job.model_name} → ${job.target}${job.cached && " (from the cache)"}
        ${job.batch_id && html`, in <a href=${link(`batches/${job.batch_id}`)}>a batch</a>`}
      </p>
      ${job.report?.quantization_loss.length > 0 && html`<${Loss} report=${job.report} />`}
      ${job.report?.verification.kl && html`<${Divergence} kl=${job.report.verification.kl} />`}
      ${job.report?.first_wrong && html`<${FirstWrong} wrong=${job.report.first_wrong} />`}
      ${detail && html`<p class="faint">${detail}</p>`}
      <${Stages} job=${job} />
    </div>`;
}
