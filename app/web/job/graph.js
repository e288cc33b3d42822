// The model's graph around one node, and what that node became. A large graph is never laid out whole.

import { amend } from "../address.js";
import { bytes, compact, decibels, precise, whole } from "../format.js";
import { layout } from "../vendor/dagre.js";
import { html, useLayoutEffect, useMemo, useRef } from "../view.js";
import { ending, shortNames } from "./nodes.js";

const MOST_NODES = 80;
const [WIDTH, HEIGHT, MARGIN] = [160, 38, 4];
const LABEL_LENGTH = 24;
const EDGE = { minlen: 1, weight: 1, width: 0, height: 0, labeloffset: 10, labelpos: "r" };
const ROUTES = {
  ops: "ops of the target",
  kernel: "a kernel",
  float: "dequantized, computed in float",
  integer: "integer arithmetic",
  folded: "folded away, or merged into a neighbour",
  refused: "refused",
  unknown: "the conversion stopped before code was generated",
};

function laidOut(nodes, centre) {
  const places = nodes.around(centre, MOST_NODES);
  const labels = shortNames(places.map((place) => nodes.records[place].name), LABEL_LENGTH);
  const boxes = places.map((place, number) => ({ v: String(place), width: WIDTH, height: HEIGHT, label: labels[number] }));
  const edges = places.flatMap((to) => {
    const sources = nodes.records[to].reads.filter((from) => places.includes(from));
    return sources.map((from) => ({ v: String(from), w: String(to), ...EDGE }));
  });
  layout(boxes, edges, { nodesep: 16, ranksep: 18 }, {});
  const points = [...boxes, ...edges.flatMap((edge) => edge.points)];
  const [xs, ys] = [points.map((point) => point.x), points.map((point) => point.y)];
  const [left, top] = [Math.min(...xs) - WIDTH / 2 - MARGIN, Math.min(...ys) - HEIGHT / 2 - MARGIN];
  const [width, height] = [Math.max(...xs) + WIDTH / 2 + MARGIN - left, Math.max(...ys) + HEIGHT / 2 + MARGIN - top];
  return { boxes, edges, left, top, width, height };
}

function Box({ nodes, box, isSelected }) {
  const place = Number(box.v);
  const { name, op, reads } = nodes.records[place];
  const isAtFault = nodes.faults.has(place);

  function onKeyDown(event) {
    const next = { ArrowUp: reads[0], ArrowDown: nodes.readers[place][0], ArrowLeft: place - 1, ArrowRight: place + 1 }[event.key];
    if (!nodes.records[next]) return;
    event.preventDefault();
    amend({ node: next });
  }

  return html`
    <g role="button" tabindex=${isSelected ? 0 : -1} aria-pressed=${isSelected} class=${isAtFault ? "bad" : null}
       transform="translate(${box.x} ${box.y})" onClick=${() => amend({ node: place })} onKeyDown=${onKeyDown}>
      <title>${op} ${name}${isAtFault && ", at fault"}</title>
      <rect x=${-WIDTH / 2} y=${-HEIGHT / 2} width=${WIDTH} height=${HEIGHT} rx="5" />
      <text y="-3" text-anchor="middle">${isAtFault && "✕ "}${ending(op, 20)}</text>
      <text y="12" text-anchor="middle" class="name">${box.label}</text>
    </g>`;
}

function Drawing({ nodes, centre }) {
  const { boxes, edges, left, top, width, height } = useMemo(() => laidOut(nodes, centre), [nodes, centre]);
  const frame = useRef();

  useLayoutEffect(() => {
    const element = frame.current;
    const box = boxes.find((one) => Number(one.v) === centre);
    element.scrollTo(box.x - left - element.clientWidth / 2, box.y - top - element.clientHeight / 2);
    if (element.contains(document.activeElement)) element.querySelector("[tabindex='0']").focus({ preventScroll: true });
  }, [centre]);

  return html`
    <div class="graph scroll" ref=${frame}>
      <svg width=${width} height=${height} viewBox="${left} ${top} ${width} ${height}">
        ${edges.map((edge) => html`<polyline points=${edge.points.map(({ x, y }) => `${x},${y}`).join(" ")} />`)}
        ${boxes.map((box) => html`<${Box} key=${box.v} nodes=${nodes} box=${box} isSelected=${Number(box.v) === centre} />`)}
      </svg>
    </div>`;
}

function Details({ record, error, costs = [], unit }) {
  const cost = costs.reduce((sum, node) => sum + node.value, 0);
  const facts = {
    Route: ROUTES[record.route],
    Became: Object.entries(record.became).map(([name, count]) => (count > 1 ? `${count} × ${name}` : name)).join(", "),
    Cost: cost && `${compact(cost)} ${unit}`,
    "Multiply-adds": unit !== "multiply-adds" && record.multiply_adds && compact(record.multiply_adds),
    Bytes: record.bytes && bytes(record.bytes),
    "Memory traffic": record.bytes_moved && bytes(record.bytes_moved),
    "Largest error": error && precise(error.max_abs_error),
    "Signal to error": error?.snr_db != null && decibels(error),
  };
  const known = Object.entries(facts).filter(([, value]) => value);
  return html`
    <div class="card" role="status">
      <strong>${record.op} "${record.name}"</strong>
      <dl>${known.map(([name, value]) => html`<dt>${name}</dt><dd>${value}</dd>`)}</dl>
    </div>`;
}

function Finder({ nodes, text, centre }) {
  const matches = useMemo(() => nodes.search(text), [nodes, text]);
  const current = matches.indexOf(centre);
  const step = (by) => amend({ node: matches.at((current + by) % matches.length) });
  const onInput = ({ target }) => amend({ find: target.value, node: nodes.search(target.value)[0] ?? centre });

  function onSubmit(event) {
    event.preventDefault();
    if (matches.length) step(1);
  }

  return html`
    <form class="row" onSubmit=${onSubmit}>
      <label>Find a node<input type="search" value=${text} onInput=${onInput} /></label>
      ${matches.length > 1 && html`
        <button type="button" class="repeats" onClick=${() => step(current < 0 ? 0 : -1)}>Previous</button>
        <button class="repeats">Next</button>`}
      ${matches.length > 0 && html`<span class="faint">${current >= 0 && `${whole(current + 1)} of `}${whole(matches.length)} found</span>`}
      ${text && matches.length === 0 && html`<span class="faint">No node has that in its name.</span>`}
    </form>`;
}

export function Graph({ nodes, query }) {
  const { records, faults } = nodes;
  const centre = records[Number(query.node)] ? Number(query.node) : ([...faults][0] ?? 0);
  return html`
    <${Finder} nodes=${nodes} text=${query.find ?? ""} centre=${centre} />
    <div class="split">
      <${Drawing} nodes=${nodes} centre=${centre} />
      <${Details} record=${records[centre]} error=${nodes.layers.get(centre)} costs=${nodes.costs.get(centre)} unit=${nodes.unit} />
    </div>
    <p class="faint">
      ${records.length > MOST_NODES && `At most ${MOST_NODES} of ${whole(records.length)} nodes, around the selected one. `}
      ${faults.size > 0 && `${faults.size} at fault. `}The arrow keys move from a selected node.
    </p>`;
}
