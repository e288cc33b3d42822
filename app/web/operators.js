// The support table.

import { getJson } from "./api.js";
import { Loaded, useResource } from "./loading.js";
import { html } from "./view.js";
import { Badge, Choice, Search, Table } from "./widgets.js";

const TONES = { supported: "good", partial: "warn", unsupported: "bad" };

// Loads one row for each operator, with an entry for each target and for Hexagon's QNN back end.
async function readTable(path, init) {
  const targets = [...(await getJson(path, init)).targets.map((target) => target.name), "qnn"];
  const columns = await Promise.all(targets.map((name) => getJson(`${path}/${name}/ops?source=all`, init)));
  const cells = (place) => Object.fromEntries(columns.map(({ target, ops }) => [target, ops[place]]));
  return { targets, rows: columns[0].ops.map((op, place) => ({ id: op.name, source: op.source, cells: cells(place) })) };
}

const isRefused = (op) => op?.status === "partial" || op?.status === "unsupported";

function Support({ op }) {
  if (!op.cases) return html`<${Badge} tone=${TONES[op.status]}>${isRefused(op) ? "refused" : "not tried"}<//>`;
  return html`
    <${Badge} tone=${TONES[op.status]}>${op.passed} of ${op.cases}<//>
    ${op.refusals.map((reason) => html`<p class="faint refusal">${reason}</p>`)}`;
}

export function OperatorsPage({ query }) {
  const table = useResource("v1/targets", { read: readTable });

  function matches(row) {
    const isNamed = row.id.toLowerCase().includes((query.name ?? "").trim().toLowerCase());
    return isNamed && (!query.source || row.source === query.source) && (!query.refused || isRefused(row.cells[query.refused]));
  }

  function found({ targets, rows }) {
    const shown = rows.filter(matches);
    const columns = { Operator: (row) => row.id };
    for (const name of targets) columns[name] = (row) => html`<${Support} op=${row.cells[name]} />`;
    return html`
      <div class="row">
        <${Search} label="Search" name="name" value=${query.name} />
        <${Choice} label="Source" name="source" value=${query.source} values=${["", ...new Set(rows.map((row) => row.source))]} />
        <${Choice} label="Refused on" name="refused" value=${query.refused} values=${["", ...targets]} blank="no filter" />
      </div>
      ${shown.length > 0 && html`<div class="operators"><${Table} columns=${columns} items=${shown} /></div>`}
      ${shown.length === 0 && html`<p class="faint">No operators match.</p>`}`;
  }

  return html`
    <h1>Operators</h1>
    <p class="faint">
      How many test cases pass on each target, and why the others are refused. An ONNX case passes if it runs with the right
      ${" "}result, and any other if the operator is legalized for the target. “Not tried” marks an operator that is read, but has no case.
      ${" "}<code>qnn</code> is <code>hexagon</code> with <code>backend=qnn</code>, whose compiler may refuse more.
    </p>
    <${Loaded} resource=${table}>${found}<//>`;
}
