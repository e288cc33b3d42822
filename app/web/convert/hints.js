// The converter's hints name the flags of the command line. On the pages they name the form's fields instead.

import { BOUNDS, SAMPLES_LABEL, SHAPES, SIZE_LABELS, SIZES } from "./options.js";

const field = (scope) => (_, name) => `"${SIZE_LABELS[scope]} ${name}"`;
const REWRITES = [
  [/ \(option "(dims|input_shapes)"\)/g, ""],
  [/\b([Pp])ass (?=--dim |--input-shape )/g, (_, initial) => (initial === "P" ? "Fill in " : "fill in ")],
  [/(?<==N|\.\.\.) (?=--dim |--input-shape )/g, ", "],
  [/--dim (.+?)=N/g, field(SIZES)],
  [/--input-shape (.+?)=(?:N,N,)?\.\.\./g, field(SHAPES)],
  [/--option 'max_dims=\{"(.+?)": N\}'/g, field(BOUNDS)],
  [/--option 'max_dims=\{"(.+?)": (\d+)\}'/g, (flag, name, size) => `${size} in ${field(BOUNDS)(flag, name)}`],
  [/\badd --option (\w+)=true/g, 'tick "$1"'],
  [/--option (\w+)=true/g, '"$1" ticked'],
  [/"?\bmax_dims\b"?/g, `the "${SIZE_LABELS[BOUNDS]}" fields`],
  [/, such as --option \w+=/g, ", such as "],
  [/\(--inputs, or the (upload )?field `inputs`\)/g, `under "${SAMPLES_LABEL}"`],
];

export const withFieldNames = (hint) => REWRITES.reduce((text, [flag, words]) => text.replace(flag, words), hint);
