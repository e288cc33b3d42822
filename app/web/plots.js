// Bars by layer. With more layers than bars fit, a bar shows the highest of its neighbours.

import { action, choice, compact, faint, fill, h, precise } from "./dom.js";

const [WIDTH, HEIGHT, LEFT, MOST_BARS] = [1000, 150, 68, 300];

function bars(items, { ticks, level, limit, label, show, title, top = "Highest" }) {
  const group = Math.ceil(items.length / MOST_BARS);
  const shown = [];
  for (let start = 0; start < items.length; start += group) {
    shown.push(items.slice(start, start + group).reduce((a, b) => (b.isBad > a.isBad || (b.isBad === a.isBad && b.value > a.value) ? b : a)));
  }
  const step = Math.min((WIDTH - LEFT) / shown.length, 60);
  const y = (value) => 10 + (1 - Math.min(Math.max(level(value), 0), 1)) * (HEIGHT - 30);
  const line = (value, kind) => h("line", { x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value), class: kind });
  const plot = h(
    "svg",
    { class: "plot", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title },
    ticks.map(([value, text]) => [line(value), h("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, text)]),
    shown.map((item, n) => {
      const height = Math.max(HEIGHT - 20 - y(item.value), 1);
      const box = { x: LEFT + n * step + 1, y: HEIGHT - 20 - height, width: Math.max(step * 0.8, 1), height };
      return [
        h("rect", { ...box, class: item.isBad ? "bad" : limit && item.value > limit && "warn", onclick: () => show?.(item.name) }, h("title", null, `${item.name}: ${label(item)}`)),
        step === 60 && h("text", { x: box.x + box.width / 2, y: HEIGHT - 5, "text-anchor": "middle" }, item.op.split(".").at(-1).slice(0, 8)),
      ];
    }),
    step < 60 && h("text", { x: LEFT, y: HEIGHT - 5 }, `${items.length.toLocaleString("en")} layers, in the order that they run`),
    limit && line(limit, "limit"),
  );
  const highest = [...items].filter((item) => item.value > 0).sort((a, b) => b.value - a.value).slice(0, 3);
  const named = highest.map((item, n) => [n > 0 && ", ", show ? action(item.name, () => show(item.name)) : item.name, ` (${label(item)})`]);
  return [h("div", { class: "scroll" }, plot), faint(title, highest.length > 0 && [` ${top}: `, named, "."])];
}

export function errorPlot({ layers, first_wrong: wrong }, show) {
  const isQuantized = layers.every((layer) => layer.error_ratio == null) && layers.some((layer) => layer.snr_db != null);
  const noise = (layer) => (layer.snr_db == null ? 0 : 10 ** (-layer.snr_db / 20));
  const items = layers.map((layer) => {
    const value = layer.max_abs_error == null ? Infinity : isQuantized ? noise(layer) : (layer.error_ratio ?? (layer.max_abs_error ? Infinity : 0));
    return { name: layer.node, op: layer.op, value, layer, isBad: layer.node === wrong?.node };
  });
  const top = Math.ceil(items.reduce((most, { value }) => (Number.isFinite(value) ? Math.max(most, Math.log10(value)) : most), 0) / 2) * 2;
  const powers = Array.from({ length: top / 2 + 3 }, (_, n) => 2 * n - 4).filter((_, n, all) => n % Math.ceil(all.length / 6) === 0);
  return bars(items, {
    ticks: powers.map((power) => [10 ** power, isQuantized ? `${-20 * power} dB` : `${power < 0 ? 10 ** (power + 4) / 1e4 : compact(10 ** power)}×`]),
    level: (value) => (Math.log10(value) + 5) / (top + 5),
    limit: !isQuantized && 1,
    label: ({ layer }) => (isQuantized ? `${layer.snr_db} dB` : `off by ${precise(layer.max_abs_error)}`),
    title: isQuantized ? "Signal to error." : "Largest error, as a multiple of the tolerance (dashed).",
    top: "Worst",
    show,
  });
}

const COSTS = { packets: "packets", "multiply-adds": "multiply_adds", "bytes moved": "bytes_moved", launches: "launches", bytes: "bytes" };

export function costPlot(nodes, show) {
  const known = Object.keys(COSTS).filter((name) => nodes.some((node) => node[COSTS[name]]));
  const plot = h("div");
  function draw(name) {
    const items = nodes.map((node) => ({ name: node.name, op: node.op, value: node[COSTS[name]] ?? 0, isBad: false }));
    const [most, total] = [items.reduce((a, b) => Math.max(a, b.value), 1), items.reduce((a, b) => a + b.value, 0)];
    const ticks = [0, most / 2, most].map((value) => [value, compact(value)]);
    fill(plot, bars(items, { ticks, level: (value) => value / most, label: (item) => compact(item.value), title: `${compact(total)} ${name} in all.`, show }));
  }
  if (!known.length) return faint("No node has a known cost.");
  draw(known[0]);
  return [choice("Measure", known, draw), plot];
}
