// Shows the accuracy that the option `quantize` lost: by output, by part of an output, and by layer.

import { amend } from "../address.js";
import { compact, counted, decibels, percent, precise } from "../format.js";
import { html } from "../view.js";
import { Link, Table } from "../widgets.js";

const FIRST_LAYERS = 10;


// Returns a row for each output, followed by rows for its parts.
export function lossRows(losses) {
  return losses.flatMap((loss) => [loss, ...loss.parts.map((part) => ({ ...part, name: `${loss.name}${part.place}` }))]);
}

export function textLoss({ text, top1_agreement: agreement }) {
  const perplexity = `perplexity ${precise(text.perplexity)} against ${precise(text.float_perplexity)}`;
  return `KL divergence ${precise(text.kl)}, ${perplexity}, and the same top token for ${percent(agreement)} of ${counted(text.tokens, "token")} of ${text.text}`;
}

function Losses({ losses }) {
  const rows = lossRows(losses);
  const columns = {
    Output: (row) => html`${row.name}${row.node && html` <span class="faint">from ${row.node}</span>`}`,
    "Signal to error": decibels,
    "Largest error": (row) => precise(row.max_abs_error),
    Cosine: rows.some((row) => row.cosine != null) && ((row) => row.cosine?.toFixed(5)),
    "Same top-1": rows.some((row) => row.top1_agreement != null) && ((row) => row.top1_agreement != null && percent(row.top1_agreement)),
  };
  return html`<${Table} columns=${columns} items=${rows} />`;
}

function method(done, text) {
  const judged = done.held_out_samples ? `${counted(done.held_out_samples, "other")}` : "the same samples, which understates the loss";
  const work = Object.entries(done.work).filter(([, share]) => share > 0).map(([precision, share]) => `${percent(share)} in ${precision}`);
  const goals = [done.min_snr_db != null && `${done.min_snr_db} dB`, done.max_kl != null && `a KL divergence of ${done.max_kl}`].filter(Boolean);
  const goal = goals.length ? ` The goal was ${goals.join(" and ")}.` : "";
  const feedback = done.calibration_samples ? `, with error feedback from ${counted(done.calibration_samples, "text")}` : "";
  if (text) return `Only weights were rounded${feedback}. Measured on ${text.text}.${goal} Work: ${work.join(", ")}.`;
  if (!done.calibration_samples) return `Only weights were rounded. Measured on ${counted(done.held_out_samples, "sample")}.${goal} Work: ${work.join(", ")}.`;
  return `Calibrated by ${done.calibration} on ${counted(done.calibration_samples, "sample")}, and measured on ${judged}.${goal} Work: ${work.join(", ")}.`;
}

function Ranking({ layers, showsAll, showNode }) {
  const isRanked = layers.some((layer) => layer.snr_db != null);
  const columns = {
    Layer: (layer) => (showNode ? html`<${Link} onClick=${() => showNode(layer)}>${layer.node}<//>` : layer.node),
    Operator: (layer) => layer.op,
    "Output with only this quantized": isRanked && ((layer) => layer.snr_db != null && `${layer.snr_db.toFixed(1)} dB`),
    Precision: (layer) => html`${layer.precision}${layer.reason && html` <span class="faint">(${layer.reason})</span>`}`,
    "Multiply-adds": (layer) => layer.multiply_adds > 0 && compact(layer.multiply_adds),
  };
  const toggle = () => amend({ ranking: showsAll ? null : "all" });
  return html`
    <${Table} columns=${columns} items=${showsAll ? layers : layers.slice(0, FIRST_LAYERS)} />
    <p class="faint">
      ${isRanked && "The layers that cost the most accuracy come first. "}
      ${layers.length > FIRST_LAYERS && html`<${Link} onClick=${toggle}>${showsAll ? "Show fewer" : `Show all ${layers.length}`}<//>`}
    </p>`;
}

export function Quantization({ report: { quantization_loss: losses, quantization: done }, query, showNode }) {
  return html`
    <${Losses} losses=${losses} />
    ${done && html`
      <p class="faint">${method(done, losses[0]?.text)}</p>
      <${Ranking} layers=${done.layers} showsAll=${query.ranking === "all"} showNode=${showNode} />`}`;
}
