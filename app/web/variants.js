// Shows each model of a batch with its variants' verdicts, sizes, accuracies and costs.

import { link } from "./address.js";
import { withFieldNames } from "./convert/hints.js";
import { bytes, compact } from "./format.js";
import { Loaded, useResource } from "./loading.js";
import { html, useLayoutEffect, useRef } from "./view.js";
import { Badge, Section, Table } from "./widgets.js";

const TONES = { verified: "good", unverified: "warn", "not verified": "warn" };

// The service draws the plot, and writes every name in it as text.
function Plot({ svg }) {
  const holder = useRef();
  useLayoutEffect(() => holder.current.replaceChildren(new DOMParser().parseFromString(svg, "image/svg+xml").documentElement), [svg]);
  return html`<div class="scroll scatter" ref=${holder}></div>`;
}

const hasCosts = (model) => model.variants.some((variant) => variant.cost != null);

function Model({ model }) {
  const notes = (variant) => (variant.errors.length ? variant.errors : variant.warnings);
  const isKnown = (field) => model.variants.some((variant) => variant[field] != null && variant[field] !== "");
  const columns = {
    Variant: (variant) => html`<a href=${link(`jobs/${variant.job_id}`)}>${variant.target}, ${variant.option_set}</a>`,
    Result: (variant) => html`<${Badge} tone=${TONES[variant.verdict] ?? "bad"}>${variant.verdict}<//>`,
    Size: isKnown("bytes") && ((variant) => variant.bytes != null && bytes(variant.bytes)),
    Accuracy: isKnown("accuracy") && ((variant) => variant.accuracy),
    Cost: hasCosts(model) && ((variant) => variant.cost != null && `${compact(variant.cost)} ${variant.cost_unit}`),
    "Causes and warnings": model.variants.some((variant) => notes(variant).length)
      && ((variant) => notes(variant).slice(0, 3).map((text) => html`<div class="faint">${withFieldNames(text)}</div>`)),
  };
  return html`
    <h3>${model.name}</h3>
    <div class="variants"><${Table} columns=${columns} items=${model.variants} /></div>
    ${model.plot && html`<${Plot} svg=${model.plot} />`}`;
}

export function Variants({ batch, version }) {
  const summary = ({ models, is_complete: isComplete }) => html`
    ${models.map((model) => html`<${Model} model=${model} />`)}
    <p class="faint">
      ${models.some(hasCosts) && "A cost is a count, and not a time. Those of one unit are ranked, the cheapest first."}
      ${!isComplete && " These are the newest jobs. The command line sums up all."}
    </p>`;
  const resource = useResource(`v1/batches/${batch.id}/summary`, { version });
  return html`<${Section} title="Which target and precision?"><${Loaded} resource=${resource}>${summary}<//><//>`;
}
