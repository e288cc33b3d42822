// Shows how the artifact does on the user's samples, and those on which it differs most from the source.

import { request } from "../api.js";
import { counted, percent } from "../format.js";
import { useResource } from "../loading.js";
import { html, useLayoutEffect, useRef } from "../view.js";
import { Table } from "../widgets.js";

const readPicture = async (path, init) => createImageBitmap(await (await request(path, init)).blob());

// An <img> could not send the API key.
function Picture({ path, name }) {
  const { data: bitmap } = useResource(path, { read: readPicture });
  const canvas = useRef();
  useLayoutEffect(() => {
    if (bitmap) canvas.current.getContext("2d").drawImage(bitmap, 0, 0);
  }, [bitmap]);
  return html`<canvas ref=${canvas} width=${bitmap?.width} height=${bitmap?.height} role="img" aria-label=${name}></canvas>`;
}

function Sample({ job, sample }) {
  const differs = sample.source_class !== sample.artifact_class;
  return html`
    <figure>
      ${sample.picture && html`<${Picture} path=${`v1/jobs/${job.id}/artifacts/${sample.picture}`} name=${sample.name} />`}
      <figcaption>
        <div class="faint">${sample.name}${sample.snr_db != null && `, ${sample.snr_db.toFixed(1)}\u00a0dB`}</div>
        ${sample.label != null && html`<div>Label: ${sample.label}</div>`}
        ${sample.source_class != null && html`<div>${differs ? "Source" : "Both"}: ${sample.source_class}</div>`}
        ${differs && html`<div class="warn differs">Artifact: ${sample.artifact_class}</div>`}
      </figcaption>
    </figure>`;
}

export function Accuracy({ job, accuracy }) {
  const rows = accuracy.source ? [{ name: "Source", ...accuracy.source }, { name: "Artifact", ...accuracy.artifact }] : [];
  const columns = { Model: (row) => row.name, "Top-1": (row) => percent(row.top1), "Top-5": rows[0]?.top5 != null && ((row) => percent(row.top5)) };
  const samples = counted(accuracy.samples, "sample");
  return html`
    ${rows.length > 0 && html`<${Table} columns=${columns} items=${rows} />`}
    ${accuracy.agreement != null && html`<p>They have the same best class for <strong>${percent(accuracy.agreement)}</strong> of ${samples}.</p>`}
    <p class="faint">
      Measured by ${accuracy.measured_on}. ${accuracy.labels && `The labels come from ${accuracy.labels}. `}
      ${accuracy.differing.length > 0 && "The two differ most on these:"}
    </p>
    <div class="samples">${accuracy.differing.map((sample) => html`<${Sample} job=${job} sample=${sample} />`)}</div>`;
}
