// Converts between the form's texts and a job's options.
//
// The address holds each field's text under `scope:name`. The scope is a target, "all" for an option that every target
// has alike, "dims" or "max_dims" for a dimension's size or bound, or "input_shapes" for an input.

export const ALL = "all";
export const [SIZES, BOUNDS, SHAPES] = ["dims", "max_dims", "input_shapes"];
export const SIZE_LABELS = { [SIZES]: "Dimension", [BOUNDS]: "Bound of", [SHAPES]: "Shape of" };
export const SAMPLES_LABEL = "Sample inputs";
const SIZE_OPTIONS = Object.keys(SIZE_LABELS);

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
  return { ...form, ...property, name, kind, choices, listOf: property["x-list-of"] };
}

// Applies what an option's schema says of the other fields of its scope, whose texts are given.
// "x-default-by" has pairs of an option and the default for each of its values, where a list counts as its first name.
// "x-several-need" has the values without which a list takes only one name.
export function withDependencies(option, texts) {
  const implied = (option["x-default-by"] ?? []).map(([name, defaults]) => defaults[texts.get(name)?.split(",")[0]]);
  const unmet = Object.entries(option["x-several-need"] ?? {}).find(([name, value]) => texts.get(name) !== value);
  const isRefused = unmet && texts.get(option.name)?.includes(",");
  return {
    ...option,
    default: implied.find(Boolean) ?? option.default,
    takesOne: Boolean(unmet),
    ...(isRefused && { refusal: `Several need ${unmet.join("=")}. Choose that, or keep one.` }),
  };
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

// Reads a shape as people type it: (1, 6, 8), [1,6,8], 1x6x8 or 1 6 8. Returns null for any other text.
export function parseShape(text) {
  const inner = text.trim().replace(/^\((.*)\)$|^\[(.*)\]$/, "$1$2").trim().replace(/\s*,$/, "");
  const sizes = inner ? inner.split(/\s*[,x×*]\s*|\s+/i) : [];
  return text.trim() && sizes.every((size) => /^0*[1-9]\d*$/.test(size)) ? sizes.map(Number) : null;
}

// Returns the sizes, bounds and shapes. A malformed one is left out, as in `chosenOptions`.
export function chosenSizes(query) {
  const sizes = {};
  for (const scope of SIZE_OPTIONS) {
    const parse = scope === SHAPES ? parseShape : Number;
    const entries = [...textsOf(query, scope)].map(([name, text]) => [name, parse(text)]).filter(([, size]) => size);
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
