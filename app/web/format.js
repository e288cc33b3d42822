// Formats numbers and shapes.

const LONGEST_VALUE = 100; // An option may hold a whole tensor.
const ONLY_OPTION_SET = "default"; // Its name in a batch that was given none.

function withPrefix(count, prefixes) {
  const rounded = Number(count.toPrecision(3));
  const power = Math.min(Math.floor(Math.log10(Math.max(rounded, 1)) / 3), prefixes.length - 1);
  return `${Number((rounded / 1000 ** power).toPrecision(3))}${prefixes[power]}`;
}

export const compact = (count) => withPrefix(count, ["", " k", " M", " G", " T"]);
export const bytes = (count) => withPrefix(count, [" B", " kB", " MB", " GB", " TB"]);
export const percent = (share) => `${Number((share * 100).toFixed(1))}%`;
export const whole = (count) => count.toLocaleString("en");
export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
export const shape = (sizes) => (sizes ? `[${sizes.map((size) => size ?? "?").join(", ")}]` : "any shape");

export function precise(number) {
  if (number == null) return "not finite";
  if (number === 0) return "0";
  return number < 0.001 ? number.toExponential(2) : number.toPrecision(3);
}

// A signal-to-error ratio is null both where there is no error and where there is no signal.
export function decibels({ snr_db: ratio, max_abs_error: error }) {
  if (ratio != null) return `${ratio.toFixed(1)} dB`;
  return error === 0 ? "equal" : `off by ${precise(error)}`;
}

// Says what sets a job apart from others of its model and target: its option set, its options and its samples.
export function describeOptions(job) {
  const shortened = (text) => (text.length > LONGEST_VALUE ? `${text.slice(0, LONGEST_VALUE)}…` : text);
  const options = Object.entries(job.options).map(([name, value]) => `${name}=${shortened(typeof value === "string" ? value : JSON.stringify(value))}`);
  const settings = [...options, job.inputs_sha256 && `samples ${job.inputs_name ?? job.inputs_sha256.slice(0, 8)}`].filter(Boolean);
  return [job.option_set !== ONLY_OPTION_SET && job.option_set, settings.join(", ")].filter(Boolean).join(": ");
}

// True if a verification neither passed nor failed.
export const isUnverified = (status) => status === "unavailable" || status === "inconclusive";
