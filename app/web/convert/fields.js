// The form's controls. Each reads and writes one parameter of the address.

import { amend } from "../address.js";
import { html, useLayoutEffect, useRef } from "../view.js";
import { Prose } from "../widgets.js";
import { fieldKey, mistakeIn, textsOf, withDependencies } from "./options.js";

// Returns a ref for a control, which keeps the form from being sent unless `mistake` is empty.
export function useValidity(mistake) {
  const element = useRef();
  useLayoutEffect(() => element.current.setCustomValidity(mistake));
  return element;
}

// Edits a text of names with commas between them: a list for each name, and one more to add another.
function ListControl({ option, id, text, common }) {
  const chosen = text ? text.split(",") : [];
  function list(name, place) {
    const onChange = (event) => amend({ [id]: chosen.toSpliced(place, 1, event.target.value).filter(Boolean).join(",") });
    const choices = new Set([...option.listOf.filter((choice) => choice === name || !chosen.includes(choice)), name]);
    return html`
      <select ...${place === 0 ? common : { "aria-label": `${option.name} ${place + 1}` }} value=${name} onChange=${onChange}>
        <option value="">${chosen.length === 0 ? "default" : name ? "remove" : "add another"}</option>
        ${[...choices].filter(Boolean).map((choice) => html`<option value=${choice}>${choice}</option>`)}
      </select>`;
  }
  return (option.takesOne && chosen.length > 0 ? chosen : [...chosen, ""]).map(list);
}

function Control({ option, id, text }) {
  const common = { ref: useValidity(option.refusal ?? mistakeIn(option, text)), id, "aria-describedby": `${id}-help` };
  const onInput = (event) => amend({ [id]: event.target.value });

  if (option.listOf) return html`<${ListControl} ...${{ option, id, text, common }} />`;
  if (option.kind === "boolean") {
    const onChange = ({ target }) => amend({ [id]: target.checked === option.default ? null : target.checked });
    return html`<input ...${common} type="checkbox" checked=${text ? text === "true" : option.default} onChange=${onChange} />`;
  }
  if (option.choices) {
    return html`
      <select ...${common} value=${text} onChange=${onInput}>
        <option value="">default${option.default != null && `: ${option.default}`}</option>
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
      <span class="faint" id=${`${id}-help`}>
        ${option.refusal && html`<p class="card warn">${option.refusal}</p>`}
        <${Prose} text=${option.description ?? ""} />
      </span>`;
  }
  const texts = textsOf(query, scope);
  return html`<div class="fields">${options.map((option) => field(withDependencies(option, texts)))}</div>`;
}
