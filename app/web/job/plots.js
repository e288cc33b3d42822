// The bar chart of the error by layer. If there are more layers than bars, a bar shows the highest of several adjacent layers.

import { compact, decibels, precise, whole } from "../format.js";
import { html } from "../view.js";
import { joined, Link } from "../widgets.js";

const [WIDTH, HEIGHT, LEFT, TOP, FLOOR] = [1000, 150, 68, 10, 130];
const [MOST_BARS, WIDEST_BAR, MOST_TICKS] = [300, 60, 6];
const LEAST_POWER = -5; // The error plot's axis starts at this power of ten.

function thinned(items) {
  const size = Math.ceil(items.length / MOST_BARS);
  const groups = Map.groupBy(items, (_, place) => Math.floor(place / size));
  const higher = (a, b) => (b.value > a.value ? b : a);
  return [...groups.values()].map((group) => group.find((item) => item.isBad) ?? group.reduce(higher));
}

// An item has a name, an op, a value, a label and perhaps `show`. `level` maps a value to a height between 0 and 1.
function Bars({ items, ticks, level, limit, title }) {
  const shown = thinned(items);
  const step = Math.min((WIDTH - LEFT) / shown.length, WIDEST_BAR);
  const y = (value) => FLOOR - Math.min(Math.max(level(value), 0), 1) * (FLOOR - TOP);
  const line = (value, kind) => html`<line x1=${LEFT} x2=${WIDTH} y1=${y(value)} y2=${y(value)} class=${kind} />`;
  const tick = ([value, text]) => html`${line(value)}<text x=${LEFT - 6} y=${y(value) + 4} text-anchor="end">${text}</text>`;

  function bar(item, place) {
    const [x, width, height] = [LEFT + place * step + 1, Math.max(step * 0.8, 1), Math.max(FLOOR - y(item.value), 1)];
    const tone = item.isBad ? "bad" : limit && item.value > limit && "warn";
    return html`
      <rect x=${x} y=${FLOOR - height} width=${width} height=${height} class=${tone || null} onClick=${item.show}>
        <title>${item.name}: ${item.label}</title>
      </rect>
      ${step === WIDEST_BAR && html`<text x=${x + width / 2} y=${HEIGHT - 5} text-anchor="middle">${item.op.split(".").at(-1).slice(0, 8)}</text>`}`;
  }

  const highest = items.filter((item) => item.value > 0).sort((a, b) => b.value - a.value).slice(0, 3);
  const named = highest.map((item) => html`${item.show ? html`<${Link} onClick=${item.show}>${item.name}<//>` : item.name} (${item.label})`);
  return html`
    <div class="scroll">
      <svg class="plot" viewBox="0 0 ${WIDTH} ${HEIGHT}" role="img" aria-label=${title}>
        ${ticks.map(tick)}${shown.map(bar)}${limit && line(limit, "limit")}
        ${step < WIDEST_BAR && html`<text x=${LEFT} y=${HEIGHT - 5}>${whole(items.length)} layers, in the order that they run</text>`}
      </svg>
    </div>
    <p class="faint">${title}${named.length > 0 && [" Worst: ", joined(named), "."]}</p>`;
}

const unmeasured = (layer) => (layer.max_abs_error === 0 ? 0 : Infinity);

const IN_DECIBELS = {
  title: "Signal to error: a higher bar is worse.",
  value: (layer) => (layer.snr_db == null ? unmeasured(layer) : 10 ** (-layer.snr_db / 20)),
  label: decibels,
  tick: (power) => `${-20 * power} dB`,
};
const IN_TOLERANCES = {
  title: "Largest error, as a multiple of the tolerance (dashed).",
  value: (layer) => layer.error_ratio ?? unmeasured(layer),
  label: (layer) => (layer.error_ratio == null ? decibels({ ...layer, snr_db: null }) : `${precise(layer.error_ratio)}×`),
  tick: (power) => `${power < 0 ? Number(`1e${power}`) : compact(10 ** power)}×`,
  limit: 1,
};

export function ErrorPlot({ report: { layers, first_wrong: wrong, quantization }, showNode }) {
  if (!layers.length) return html`<p class="faint">Convert with the option per_layer to see it.</p>`;
  if (layers.every((layer) => layer.max_abs_error === 0)) return html`<p class="faint">Every layer equals the ${quantization ? "quantized model" : "source"}'s on the sample that was measured.</p>`;
  // A quantized layer has no tolerance, so one of them puts the whole plot in decibels.
  const unit = layers.some((layer) => layer.error_ratio == null && layer.snr_db != null) ? IN_DECIBELS : IN_TOLERANCES;
  const items = layers.map((layer) => ({
    name: layer.node,
    op: layer.op,
    value: unit.value(layer),
    label: unit.label(layer),
    isBad: layer.node === wrong?.node && layer.op === wrong.op,
    show: showNode && (() => showNode(layer)),
  }));
  const highest = items.reduce((most, { value }) => (Number.isFinite(value) ? Math.max(most, value) : most), 1);
  const topPower = Math.ceil(Math.log10(highest) / 2) * 2;
  const stride = 2 * Math.ceil((topPower / 2 + 3) / MOST_TICKS);
  const ticks = [];
  for (let power = LEAST_POWER + 1; power <= topPower; power += stride) ticks.push([10 ** power, unit.tick(power)]);
  const level = (value) => (Math.log10(value) - LEAST_POWER) / (topPower - LEAST_POWER);
  return html`<${Bars} items=${items} ticks=${ticks} level=${level} limit=${unit.limit} title=${unit.title} />`;
}
