// Diagnostics, one card for each cause.

import { withFieldNames } from "./convert/hints.js";
import { html } from "./view.js";
import { Badge, joined, Link } from "./widgets.js";

const TONES = { error: "bad", warning: "warn", info: "busy" };
const SHOWN_NODES = 5;

function reason(found) {
  const prefix = `${found.op} "${found.node}": `;
  return found.message.startsWith(prefix) ? found.message.slice(prefix.length) : found.message;
}

// Returns a grouping key that is equal for nodes that differ only in their names and sizes.
function cause(found) {
  const general = found.node ? reason(found).replace(/\[[^\]]*\]|\b\d[\d,.]*/g, "") : found.message;
  return JSON.stringify([found.severity, found.code, found.op, general, found.hint]);
}

function Card({ group, showNode }) {
  const [first] = group;
  const named = group.filter((found) => found.node);
  const nodes = named.map((found) => (showNode ? html`<${Link} onClick=${() => showNode(found)}>${found.node}<//>` : found.node));
  const rest = nodes.slice(SHOWN_NODES);
  return html`
    <div class="card ${TONES[first.severity]}">
      <p>
        <${Badge} tone=${TONES[first.severity]}>${first.code}<//>
        ${" "}${named.length > 1 ? `${named.length} × ${first.op}: ${reason(first)}` : first.message}
      </p>
      ${first.hint && html`<p class="faint">${withFieldNames(first.hint)}</p>`}
      ${nodes.length > 0 && html`<p>${nodes.length > 1 ? "Nodes: " : "Node: "}${joined(nodes.slice(0, SHOWN_NODES))}</p>`}
      ${rest.length > 0 && html`<details><summary>${rest.length} more</summary>${joined(rest)}</details>`}
    </div>`;
}

export function Diagnostics({ diagnostics, showNode }) {
  const groups = [...Map.groupBy(diagnostics, cause).values()];
  const isError = ([first]) => first.severity === "error";
  groups.sort((a, b) => isError(b) - isError(a));
  return groups.map((group) => html`<${Card} group=${group} showNode=${showNode} />`);
}
