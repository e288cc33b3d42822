// Formats numbers and shapes.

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

// True if a verification neither passed nor failed.
export const isUnverified = (status) => status === "unavailable" || status === "inconclusive";
