// The form's controls. Each reads and writes one parameter of the address.

import { amend } from "../address.js";
import { html, useLayoutEffect, useRef } from "../view.js";
import { Prose } from "../widgets.js";
import { fieldKey, mistakeIn, textsOf } from "./options.js";

const SHAPE_PATTERN = String.raw`\[?[0-9,x× ]*\]?`;

function Control({ option, id, text }) {
  const element = useRef();
  useLayoutEffect(() => element.current.setCustomValidity(mistakeIn(option, text)), [text]);
  const common = { ref: element, id, "aria-describedby": `${id}-help` };
  const onInput = (event) => amend({ [id]: event.target.value });

  if (option.kind === "boolean") {
    const onChange = ({ target }) => amend({ [id]: target.checked === option.default ? null : target.checked });
    return html`<input ...${common} type="checkbox" checked=${text ? text === "true" : option.default} onChange=${onChange} />`;
  }
  if (option.choices) {
    return html`
      <select ...${common} value=${text} onChange=${onInput}>
        <option value="">default: ${option.default ?? "none"}</option>
        ${option.choices.map((choice) => html`<option value=${choice}>${choice}</option>`)}
      </select>`;
  }
  if (option.kind === "integer" || option.kind === "number") {
    const limits = { min: option.minimum, max: option.maximum, step: option.kind === "integer" ? 1 : "any" };
    return html`<input ...${common} ...${limits} type="number" placeholder=${option.default} value=${text} onInput=${onInput} />`;
  }
  const hints = { names: "a, b", string: option.default, json: JSON.stringify(option.examples?.[0] ?? option.default) };
  return html`<input ...${common} pattern=${option.pattern} placeholder=${hints[option.kind]} value=${text} onInput=${onInput} />`;
}

export function OptionFields({ scope, options, query }) {
  function field(option) {
    const id = fieldKey(scope, option.name);
    return html`
      <label for=${id}>${option.name}</label>
      <span><${Control} option=${option} id=${id} text=${query[id] ?? ""} /></span>
      <span class="faint" id=${`${id}-help`}><${Prose} text=${option.description ?? ""} /></span>`;
  }
  return html`<div class="fields">${options.map(field)}</div>`;
}

// Returns the dimensions and shapes that the user must give. A leading dimension defaults to 1.
function neededSizes(model, shapes) {
  const open = model.inputs.filter((input) => !shapes.has(input.name));
  const given = new Set(model.inputs.filter((input) => shapes.has(input.name)).flatMap((input) => input.shape ?? []));
  const leading = new Set(open.map((input) => input.shape?.[0]));
  return {
    dims: model.unbound_dimensions.filter((name) => !leading.has(name) && !given.has(name)),
    shapes: open.filter((input) => !input.shape || input.shape.includes(null, 1)).map((input) => input.name),
  };
}

// `fallback` is the help text for a blank size, if samples or `dynamic` cover it. `bounds` is the option max_dims.
export function SizeFields({ model, query, fallback, bounds }) {
  const [dims, shapes] = [textsOf(query, "dims"), textsOf(query, "input_shapes")];
  const needed = neededSizes(model, shapes);
  const isBounded = (name) => Object.hasOwn(bounds ?? {}, name);

  function field(scope, name, label, isNeeded, attributes) {
    const id = fieldKey(scope, name);
    const onInput = (event) => amend({ [id]: event.target.value });
    const blank = isBounded(name) ? "Blank: any size up to its bound." : fallback;
    const help = blank ?? (isNeeded ? "Required." : "Optional: the batch size defaults to 1.");
    return html`
      <label for=${id}>${label}</label>
      <span><input id=${id} required=${isNeeded && !blank} value=${query[id] ?? ""} onInput=${onInput} ...${attributes} /></span>
      <span class="faint">${!query[id] && help}</span>`;
  }

  const dimension = (name) => field("dims", name, `Dimension ${name}`, needed.dims.includes(name), { type: "number", min: 1 });
  function wholeShape(name) {
    const attributes = { pattern: SHAPE_PATTERN, placeholder: model.assumed_shapes[name]?.join(", ") };
    return field("input_shapes", name, `Shape of ${name}`, needed.shapes.includes(name), attributes);
  }

  return html`
    <div class="fields">
      ${[...new Set([...model.unbound_dimensions, ...dims.keys()])].map(dimension)}
      ${[...new Set([...model.needs_input_shapes, ...shapes.keys()])].map(wholeShape)}
    </div>`;
}
