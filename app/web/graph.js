// The model's graph around one node, and what that node became. A large graph is never laid out whole.

import { layout } from "./dagre.js";
import { bytes, compact, faint, fill, h, precise } from "./dom.js";

const [MOST_NODES, WIDTH, HEIGHT] = [80, 150, 38];
const ROUTES = {
  ops: "ops of the target", kernel: "a kernel", float: "dequantized, computed in float", integer: "integer arithmetic",
  folded: "folded away, or merged into a neighbour", refused: "refused", unknown: "the conversion stopped before its code",
};

function neighbourhood(nodes, readers, centre) {
  if (nodes.length <= MOST_NODES) return new Set(nodes.keys());
  const found = new Set([centre]);
  for (const index of found) {
    for (const next of [...nodes[index].reads, ...readers[index]]) if (found.size < MOST_NODES) found.add(next);
  }
  return found;
}

const shortened = (text, most) => (text.length > most ? `…${text.slice(1 - most)}` : text);

export function graphView(nodes, report) {
  const places = new Map(nodes.map((node, index) => [node.name, index]).reverse());
  const holder = (name) => (!name || places.has(name) ? places.get(name) : holder(name.slice(0, Math.max(name.lastIndexOf("/"), 0))));
  const readers = nodes.map(() => []);
  nodes.forEach((node, index) => node.reads.forEach((read) => readers[read].push(index)));
  const faults = new Set(report.diagnostics.filter((found) => found.severity === "error").map((found) => holder(found.node)));
  faults.delete(undefined);
  const errors = new Map(report.layers.map((layer) => [layer.node, layer]));
  const [canvas, details, note] = [h("div", { class: "graph scroll" }), h("div", { class: "card", role: "status" }), faint()];

  function describe(node) {
    const error = errors.get(node.name);
    const facts = {
      Route: ROUTES[node.route],
      Became: Object.entries(node.became).map(([name, count]) => (count > 1 ? `${count} × ${name}` : name)).join(", "),
      "Multiply-adds": node.multiply_adds && compact(node.multiply_adds),
      Bytes: node.bytes && bytes(node.bytes),
      Packets: node.packets && compact(node.packets),
      Launches: node.launches,
      Error: error && `${precise(error.max_abs_error)} at most${error.snr_db == null ? "" : `, ${error.snr_db} dB`}`,
    };
    const listed = Object.entries(facts).filter(([, value]) => value).map(([name, value]) => [h("dt", null, name), h("dd", null, value)]);
    fill(details, h("strong", null, `${node.op} "${node.name}"`), h("dl", null, listed));
  }

  function draw(centre, takesFocus) {
    const shown = neighbourhood(nodes, readers, centre);
    const boxes = [...shown].sort((a, b) => a - b).map((index) => ({ v: String(index), width: WIDTH, height: HEIGHT }));
    const edge = { minlen: 1, weight: 1, width: 0, height: 0, labeloffset: 10, labelpos: "r" };
    const edges = [...shown].flatMap((to) => nodes[to].reads.filter((from) => shown.has(from)).map((from) => ({ v: String(from), w: String(to), ...edge })));
    layout(boxes, edges, { nodesep: 16, ranksep: 18 }, {});
    const points = [...boxes, ...edges.flatMap(({ points }) => points)];
    const [left, top] = [Math.min(...points.map(({ x }) => x)) - WIDTH / 2 - 4, Math.min(...points.map(({ y }) => y)) - HEIGHT / 2 - 4];
    const [width, height] = [Math.max(...points.map(({ x }) => x)) + WIDTH / 2 + 4 - left, Math.max(...points.map(({ y }) => y)) + HEIGHT / 2 + 4 - top];
    const drawn = boxes.map(({ v, x, y }) => {
      const [index, node] = [Number(v), nodes[v]];
      const onkeydown = (event) => {
        const next = { ArrowUp: node.reads[0], ArrowDown: readers[index][0], ArrowLeft: index - 1, ArrowRight: index + 1 }[event.key];
        if (nodes[next]) event.preventDefault(), draw(next, true);
      };
      const state = { role: "button", tabindex: index === centre ? 0 : -1, "aria-pressed": String(index === centre), class: faults.has(index) && "bad" };
      return h(
        "g",
        { ...state, transform: `translate(${x} ${y})`, onclick: () => draw(index, true), onkeydown },
        h("title", null, `${node.op} ${node.name}${faults.has(index) ? ", at fault" : ""}`),
        h("rect", { x: -WIDTH / 2, y: -HEIGHT / 2, width: WIDTH, height: HEIGHT, rx: 5 }),
        h("text", { y: -3, "text-anchor": "middle" }, faults.has(index) && "✕ ", shortened(node.op, 20)),
        h("text", { y: 12, "text-anchor": "middle", class: "name" }, shortened(node.name, 23)),
      );
    });
    const lines = edges.map(({ points }) => h("polyline", { points: points.map(({ x, y }) => `${x},${y}`).join(" ") }));
    fill(canvas, h("svg", { width, height, viewBox: `${left} ${top} ${width} ${height}` }, lines, drawn));
    const part = shown.size < nodes.length ? `${shown.size} of ${nodes.length.toLocaleString("en")} nodes, around the selected one. ` : "";
    fill(note, part, faults.size > 0 && `${faults.size} at fault. `, "The arrow keys move through the graph.");
    describe(nodes[centre]);
    const box = boxes.find(({ v }) => Number(v) === centre);
    requestAnimationFrame(() => canvas.scrollTo(box.x - left - canvas.clientWidth / 2, box.y - top - canvas.clientHeight / 2));
    if (takesFocus) canvas.querySelector("[tabindex='0']").focus({ preventScroll: true });
  }

  function find(event) {
    event.preventDefault();
    const text = field.value.toLowerCase();
    const index = places.get(field.value) ?? nodes.findIndex((node) => `${node.name} ${node.op}`.toLowerCase().includes(text));
    if (index < 0) fill(note, "No node has that in its name.");
    else draw(index, true);
  }

  const field = h("input", { type: "search" });
  const element = h("div", null, h("form", { onsubmit: find }, h("label", null, "Find a node ", field)), h("div", { class: "split" }, canvas, details), note);
  draw([...faults][0] ?? 0, false);
  const show = (name) => holder(name) !== undefined && (draw(holder(name), true), element.scrollIntoView());
  return { element, show };
}
