// Diagnostics, one card for each cause.

import { action, badge, faint, h } from "./dom.js";

const TONES = { error: "bad", warning: "warn", info: "busy" };
const SHOWN_NODES = 5;

const reason = (found) => {
  const prefix = `${found.op} "${found.node}": `;
  return found.message.startsWith(prefix) ? found.message.slice(prefix.length) : found.message;
};

function byCause(diagnostics) {
  const groups = new Map();
  for (const found of diagnostics) {
    const general = found.node ? reason(found).replace(/\[[^\]]*\]|\b\d[\d,.]*/g, "") : found.message;
    const cause = JSON.stringify([found.severity, found.code, found.op, general, found.hint]);
    if (!groups.has(cause)) groups.set(cause, []);
    groups.get(cause).push(found);
  }
  return [...groups.values()].sort((a, b) => (b[0].severity === "error") - (a[0].severity === "error"));
}

export function diagnosticCards(diagnostics, showNode) {
  return byCause(diagnostics).map((group) => {
    const [first] = group;
    const names = group.filter((found) => found.node).map((found) => found.node);
    const listed = names.slice(0, SHOWN_NODES).map((name, n) => [n > 0 && ", ", showNode ? action(name, () => showNode(name)) : name]);
    const rest = names.slice(SHOWN_NODES);
    return h(
      "div",
      { class: `card ${TONES[first.severity]}` },
      h("p", null, badge(first.code, TONES[first.severity]), " ", group.length > 1 && names.length ? `${group.length} × ${first.op}: ${reason(first)}` : first.message),
      first.hint && faint(first.hint),
      names.length > 0 && h("p", null, names.length > 1 ? "Nodes: " : "Node: ", listed),
      rest.length > 0 && h("details", null, h("summary", null, `${rest.length} more`), rest.join(", ")),
    );
  });
}
