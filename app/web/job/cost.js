// Shows what one run of the artifact costs, and ranks the source nodes by it.
import { amend } from "../address.js";
import { bytes, compact, percent } from "../format.js";
import { html } from "../view.js";
import { Link, Table } from "../widgets.js";

const FIRST_NODES = 10;

function Ranking({ cost, nodes, showsAll, showNode }) {
  const share = (node) => percent(node.value / (cost.value || 1));
  const sizeIn = (field) => cost.nodes.some((node) => node[field]) && ((node) => node[field] > 0 && bytes(node[field]));
  const columns = {
    Node: (node) => (showNode && nodes.placesOf(node).length ? html`<${Link} onClick=${() => showNode(node)}>${node.node}<//>` : node.node),
    Operator: (node) => node.op || nodes.records[nodes.placesOf(node)[0]]?.op,
    [cost.unit[0].toUpperCase() + cost.unit.slice(1)]: (node) => compact(node.value),
    Share: (node) => html`<span class="share"><span style=${{ width: share(node) }}></span></span>${share(node)}`,
    SRAM: sizeIn("sram_bytes"),
    Flash: sizeIn("flash_bytes"),
  };
  const toggle = () => amend({ cost: showsAll ? null : "all" });
  return html`
    <div class="cost"><${Table} columns=${columns} items=${showsAll ? cost.nodes : cost.nodes.slice(0, FIRST_NODES)} /></div>
    ${cost.nodes.length > FIRST_NODES && html`<p><${Link} onClick=${toggle}>${showsAll ? "Show fewer" : `Show all ${cost.nodes.length}`}<//></p>`}`;
}

export function Cost({ cost, nodes, query, showNode }) {
  const memories = Object.entries({ SRAM: cost.sram_bytes, DRAM: cost.dram_bytes, flash: cost.flash_bytes });
  const used = memories.filter(([, size]) => size).map(([name, size]) => `, ${bytes(size)} of ${name}`);
  return html`
    <p><strong>${cost.unit === "bytes" ? bytes(cost.value) : `${compact(cost.value)} ${cost.unit}`}</strong>${used}</p>
    <p class="faint">From ${cost.source}. This is not a time on a device.</p>
    ${cost.nodes.length > 0 && html`<${Ranking} cost=${cost} nodes=${nodes} showsAll=${query.cost === "all"} showNode=${showNode} />`}`;
}
