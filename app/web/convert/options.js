// Converts between the form's texts and a job's options.
//
// The address holds each field's text under `scope:name`. The scope is a target, "all" for an option that every target
// has alike, "dims" for a named dimension, or "input_shapes" for an input.

export const ALL = "all";
const SIZE_OPTIONS = ["dims", "input_shapes"];

export const fieldKey = (scope, name) => `${scope}:${name}`;

export function textsOf(query, scope) {
  const prefix = fieldKey(scope, "");
  const own = Object.entries(query).filter(([key]) => key.startsWith(prefix));
  return new Map(own.map(([key, text]) => [key.slice(prefix.length), text]));
}

// Describes an option from its JSON Schema. An option with no simpler control is typed as JSON.
function describeOption(name, property, definitions) {
  const forms = (property.anyOf ?? [property]).filter((form) => form.type !== "null");
  let form = forms.length === 1 ? forms[0] : {};
  if (form.$ref) form = definitions[form.$ref.split("/").at(-1)];
  const choices = form.enum ?? ("const" in form ? [form.const] : null);
  let kind = "json";
  if (["boolean", "integer", "number", "string"].includes(form.type)) kind = form.type;
  else if (form.type === "array" && form.items?.type === "string") kind = "names";
  return { ...form, ...property, name, kind, choices };
}

// Groups the targets' options by scope.
export function optionsByScope(targets) {
  const propertyOf = (target, name) => JSON.stringify(target.options.properties[name]);
  const isCommon = (name) => targets.every((target) => propertyOf(target, name) === propertyOf(targets[0], name));
  function described({ options: schema }, wanted) {
    const names = Object.keys(schema.properties).filter((name) => !SIZE_OPTIONS.includes(name) && wanted(name));
    return names.map((name) => describeOption(name, schema.properties[name], schema.$defs));
  }
  const own = targets.map((target) => [target.name, described(target, (name) => !isCommon(name))]);
  return new Map([[ALL, described(targets[0], isCommon)], ...own]);
}

// Throws if the text is malformed.
export function parseOption(option, text) {
  if (option.kind === "string") return text;
  if (option.kind === "integer" || option.kind === "number") return Number(text);
  if (option.kind === "names" && !text.startsWith("[")) return text.split(",").map((name) => name.trim()).filter(Boolean);
  return JSON.parse(text);
}

export function mistakeIn(option, text) {
  try {
    if (text) parseOption(option, text);
    return "";
  } catch (error) {
    return `${option.name} must be JSON: ${error.message}`;
  }
}

// Returns the options chosen in one scope. A malformed field is left out: the form can't be sent while it has one.
export function chosenOptions(query, scope, options) {
  const texts = textsOf(query, scope);
  const given = options.filter((option) => texts.has(option.name) && !mistakeIn(option, texts.get(option.name)));
  return Object.fromEntries(given.map((option) => [option.name, parseOption(option, texts.get(option.name))]));
}

export function chosenSizes(query) {
  const parsers = { dims: Number, input_shapes: (text) => text.match(/\d+/g)?.map(Number) ?? [] };
  const sizes = {};
  for (const scope of SIZE_OPTIONS) {
    const entries = [...textsOf(query, scope)].map(([name, text]) => [name, parsers[scope](text)]);
    if (entries.length) sizes[scope] = Object.fromEntries(entries);
  }
  return sizes;
}

function optionText(option, value) {
  if (typeof value === "string") return value;
  const isPlain = option.kind === "names" && value.every((name) => /^[^,[\s]([^,]*[^,\s])?$/.test(name));
  return isPlain ? value.join(", ") : JSON.stringify(value);
}

// Returns the form fields that reproduce a job's options.
export function fieldsFor(target, options, scopes) {
  const fields = {};
  for (const scope of SIZE_OPTIONS) {
    for (const [name, size] of Object.entries(options[scope] ?? {})) {
      fields[fieldKey(scope, name)] = Array.isArray(size) ? `[${size.join(", ")}]` : size;
    }
  }
  for (const scope of [ALL, target]) {
    for (const option of scopes.get(scope).filter(({ name }) => options[name] != null)) {
      fields[fieldKey(scope, option.name)] = optionText(option, options[option.name]);
    }
  }
  return fields;
}
