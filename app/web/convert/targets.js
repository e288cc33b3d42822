// The target checkboxes, each with the target's refusals and its own options.

import { amend } from "../address.js";
import { Diagnostics } from "../diagnostics.js";
import { shape } from "../format.js";
import { html } from "../view.js";
import { Badge } from "../widgets.js";
import { OptionFields } from "./fields.js";
import { textsOf } from "./options.js";

const NONE = "none"; // An empty text would be dropped from the address.

// Returns the ticked targets. The default is the first target that accepts the model.
export function chosenTargets(query, targets, model) {
  const names = targets.map((target) => target.name);
  if (query.targets) return names.filter((name) => query.targets.split(",").includes(name));
  const mayTake = (name) => model?.targets[name].convertible || model?.targets[name].depends_on_sizes;
  return names.filter(mayTake).slice(0, 1);
}

function Outlook({ outlook }) {
  if (outlook.convertible) return html`<${Badge} tone="good">convertible<//>`;
  return outlook.depends_on_sizes ? html`<${Badge} tone="warn">needs input sizes<//>` : html`<${Badge} tone="bad">not convertible<//>`;
}

function Target({ target, outlook, options, chosen, query }) {
  const isChosen = chosen.includes(target.name);
  const others = chosen.filter((name) => name !== target.name);
  const onChange = () => amend({ targets: (isChosen ? others : [...others, target.name]).join(",") || NONE });
  const unused = isChosen ? [] : [...textsOf(query, target.name)].map(([name, text]) => `${name}=${text}`);
  return html`
    <div class="target">
      <label>
        <input type="checkbox" value=${target.name} checked=${isChosen} onChange=${onChange} />
        <strong>${target.name}</strong> ${outlook && html`<${Outlook} outlook=${outlook} />`} <span class="faint">${target.description}</span>
      </label>
      ${outlook && !outlook.depends_on_sizes && html`<${Diagnostics} diagnostics=${outlook.blockers} />`}
      ${isChosen && html`<${OptionFields} scope=${target.name} options=${options} query=${query} />`}
      ${unused.length > 0 && html`<p class="card warn">${unused.join(", ")} is not used, since ${target.name} is not ticked.</p>`}
    </div>`;
}

export function Targets({ targets, model, scopes, chosen, query }) {
  const misfit = Object.values(model?.targets ?? {}).find((outlook) => outlook.depends_on_sizes);
  const assumed = Object.entries(model?.assumed_shapes ?? {}).map(([name, sizes]) => `${name} ${shape(sizes)}`);
  const one = (target) => html`
    <${Target} target=${target} outlook=${model?.targets[target.name]} options=${scopes.get(target.name)} chosen=${chosen} query=${query} />`;
  return html`
    ${misfit && html`
      <details class="card warn">
        <summary>The sizes that were guessed don't fit this model${assumed.length > 0 && ` (${assumed.join(", ")})`}. Give the real ones above.</summary>
        <${Diagnostics} diagnostics=${misfit.blockers} />
      </details>`}
    ${targets.map(one)}`;
}
