// The fields for a model's open dimensions: a size or a bound for each, and whole shapes.

import { amend } from "../address.js";
import { html } from "../view.js";
import { useValidity } from "./fields.js";
import { BOUNDS, fieldKey, parseShape, SHAPES, SIZE_LABELS, SIZES, textsOf } from "./options.js";

const NO_SHAPE = "A shape is a list of sizes from 1 up, such as 1, 6, 8 or 1x6x8.";

// Typing a text clears the fields in `replaces`, which would contradict it.
function SizeInput({ scope, name, query, replaces, mistake = "", ...attributes }) {
  const id = fieldKey(scope, name);
  const onInput = (event) => amend({ ...Object.fromEntries(replaces.map((key) => [key, null])), [id]: event.target.value });
  return html`<input ref=${useValidity(mistake)} id=${id} value=${query[id] ?? ""} onInput=${onInput} ...${attributes} />`;
}

function Dimension({ dimension: { name, kind }, shaped, takesBound, fallback, query }) {
  const [size, bound] = [fieldKey(SIZES, name), fieldKey(BOUNDS, name)];
  const isBlank = !query[size] && !query[bound];
  const isNeeded = isBlank && kind === "input" && !shaped && !fallback;
  const common = { name, query, type: "number", min: 1, disabled: isBlank && Boolean(shaped), "aria-describedby": `${size}-help` };
  const request = takesBound ? "Give a size, or a bound if it varies at run time." : "Give a size.";

  function help() {
    if (query[bound]) return "It may be any size up to this bound.";
    if (query[size]) return "";
    if (shaped) return `The shape of ${shaped} gives it.`;
    if (kind === "computed") return "This node's size depends on the data. Give the most that it may be, unless the model limits it.";
    return fallback ?? (kind === "batch" ? "Blank: a batch size of 1." : request);
  }

  const hasSize = kind !== "computed" || query[size];
  return html`
    <label for=${hasSize ? size : bound}>${SIZE_LABELS[hasSize ? SIZES : BOUNDS]} ${name}</label>
    <span class="pair">
      ${hasSize && html`<${SizeInput} ...${common} scope=${SIZES} replaces=${[bound]} placeholder="size" mistake=${isNeeded ? request : ""} />`}
      ${(takesBound || query[bound]) && html`
        ${hasSize && html`<span class="faint">or</span>`}
        <${SizeInput} ...${common} scope=${BOUNDS} replaces=${[size]} placeholder="bound" aria-label=${`${SIZE_LABELS[BOUNDS]} ${name}`} />`}
    </span>
    <span class="faint" id=${`${size}-help`}>${help()}</span>`;
}

function Shape({ name, model, fallback, query }) {
  const id = fieldKey(SHAPES, name);
  const own = model.dimensions.filter((dimension) => dimension.inputs.includes(name));
  const replaces = own.flatMap((dimension) => [fieldKey(SIZES, dimension.name), fieldKey(BOUNDS, dimension.name)]);
  const mistake = query[id] && !parseShape(query[id]) ? NO_SHAPE : "";
  const blank = own.length > 0 ? "Or give the whole shape, instead of its dimensions." : (fallback ?? "The model does not state its rank.");
  const attributes = { required: !own.length && !fallback, placeholder: model.assumed_shapes[name]?.join(", "), "aria-describedby": `${id}-help` };
  return html`
    <label for=${id}>${SIZE_LABELS[SHAPES]} ${name}</label>
    <span><${SizeInput} scope=${SHAPES} ...${{ name, query, replaces, mistake }} ...${attributes} /></span>
    <span class="faint" id=${`${id}-help`}>${query[id] ? mistake : blank}</span>`;
}

// `fallback` is the help text for a blank size, if something else settles it. A field that has a text is always shown.
export function SizeFields({ model, query, fallback, isLanguageModel }) {
  const named = (scope) => [...textsOf(query, scope).keys()];
  const dimensions = new Map(model.dimensions.map((dimension) => [dimension.name, dimension]));
  for (const name of [...named(SIZES), ...named(BOUNDS)]) {
    if (!dimensions.has(name)) dimensions.set(name, { name, kind: "input", inputs: [] });
  }
  const shapes = new Set([...(isLanguageModel ? [] : model.needs_input_shapes), ...named(SHAPES)]);
  const takesBound = !isLanguageModel && model.entry_points.length === 0;
  const shapedBy = (dimension) => dimension.inputs.find((input) => query[fieldKey(SHAPES, input)]);
  const row = (dimension) => html`<${Dimension} key=${dimension.name} shaped=${shapedBy(dimension)} ...${{ dimension, takesBound, fallback, query }} />`;
  return html`
    <div class="fields">
      ${[...dimensions.values()].map(row)}
      ${[...shapes].map((name) => html`<${Shape} key=${name} ...${{ name, model, fallback, query }} />`)}
    </div>`;
}
