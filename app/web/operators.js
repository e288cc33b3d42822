// The support table.

import { json } from "./api.js";
import { badge, faint, fill, h, table } from "./dom.js";

const TONES = { supported: "good", partial: "warn", unsupported: "bad" };

export async function operatorsPage(page) {
  const targets = (await json("v1/targets")).targets.map((target) => target.name);
  const columns = await Promise.all(targets.map(async (name) => (await json(`v1/targets/${name}/ops`)).ops));
  const cell = (op) => badge(op.cases ? `${op.passed} of ${op.cases}` : op.status, TONES[op.status]);
  const list = h("div");
  function search(text) {
    const rows = columns[0].map((op, n) => [op.name, ...columns.map((ops) => cell(ops[n]))]).filter(([name]) => name.toLowerCase().includes(text.trim().toLowerCase()));
    fill(list, rows.length ? table(["Operator", ...targets], rows) : faint("No operator has that in its name."));
  }
  const field = h("input", { type: "search", oninput: () => search(field.value) });
  const note = faint("How many of the onnx package's test cases ran with the right result. The others are refused, with a reason.");
  fill(page, h("h1", null, "ONNX operators"), note, h("label", null, "Search ", field), list);
  search("");
}
