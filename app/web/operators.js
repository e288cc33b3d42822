// The support table.

import { getJson } from "./api.js";
import { Loaded, useResource } from "./loading.js";
import { html } from "./view.js";
import { Badge, Choice, Search, Table } from "./widgets.js";

const TONES = { supported: "good", partial: "warn", unsupported: "bad" };

// Loads one row for each operator, with an entry for each target.
async function readTable(path, init) {
  const targets = (await getJson(path, init)).targets.map((target) => target.name);
  const columns = await Promise.all(targets.map((name) => getJson(`${path}/${name}/ops?source=all`, init)));
  const rows = columns[0].ops.map((op, place) => ({ id: op.name, source: op.source, cells: columns.map(({ ops }) => ops[place]) }));
  return { targets, rows };
}

function Support({ op }) {
  if (!op.cases) return html`<${Badge} tone=${TONES[op.status]}>${op.status === "untested" ? "read" : op.status}<//>`;
  return html`
    <${Badge} tone=${TONES[op.status]}>${op.passed} of ${op.cases}<//>
    ${op.refusals.map((reason) => html`<p class="faint refusal">${reason}</p>`)}`;
}

export function OperatorsPage({ query }) {
  const table = useResource("v1/targets", { read: readTable });

  function found({ targets, rows }) {
    const text = (query.name ?? "").trim().toLowerCase();
    const shown = rows.filter((row) => row.id.toLowerCase().includes(text) && (!query.source || row.source === query.source));
    const columns = { Operator: (row) => row.id };
    targets.forEach((name, place) => {
      columns[name] = (row) => html`<${Support} op=${row.cells[place]} />`;
    });
    return html`
      <div class="row">
        <${Search} label="Search" name="name" value=${query.name} />
        <${Choice} label="Source" name="source" value=${query.source} values=${["", ...new Set(rows.map((row) => row.source))]} />
      </div>
      ${shown.length > 0 ? html`<${Table} columns=${columns} items=${shown} />` : html`<p class="faint">No operator has that in its name.</p>`}`;
  }

  return html`
    <h1>Operators</h1>
    <p class="faint">
      How many of the onnx package's test cases ran with the right result, and why the others are refused.
      ${" "}“Read” marks an operator that converts, but has no such cases.
    </p>
    <${Loaded} resource=${table}>${found}<//>`;
}
