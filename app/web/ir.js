// A stage's IR, highlighted, or what the stage changed.

import { request } from "./api.js";
import { choice, faint, fill, h } from "./dom.js";

const PAGE_LINES = 400;
const TOKENS = new RegExp(
  [
    String.raw`(?<note>  # .*| loc\(.*|/\*.*?\*/|//.*|^@@.*)`,
    String.raw`(?<op>"\w+\.\w+"(?=\()|\b\w+(?=\())`,
    String.raw`(?<text>"(?:[^"\\]|\\.)*")`,
    String.raw`(?<value>%\w+)`,
    String.raw`(?<type>tensor<[^>]*>|\b(?:[fiu]\d+|bool)\[[^\]]*\])`,
  ].join("|"),
  "g",
);

function highlighted(line, isDiff) {
  const [text, parts] = [line.length > 2000 ? `${line.slice(0, 2000)}…` : line, []];
  let end = 0;
  for (const match of text.matchAll(TOKENS)) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name]);
    parts.push(text.slice(end, match.index), h("span", { class: `t-${kind}` }, match[0]));
    end = match.index + match[0].length;
  }
  return h("div", { class: isDiff && { "+": "added", "-": "removed" }[text[0]] }, parts, text.slice(end) || " ");
}

export function irView(base, report) {
  const stages = report.stages.filter((stage) => stage.ir);
  const view = h("div");
  const state = { name: stages.find((stage) => stage.name === report.first_wrong?.stage)?.name ?? stages[0].name, filter: "" };
  const diff = h("input", { type: "checkbox", checked: state.name !== stages[0].name, onchange: () => load() });
  let [lines, latest] = [[], null];

  async function load() {
    const stage = stages.find(({ name }) => name === state.name);
    diff.disabled = stage === stages[0];
    const path = (latest = diff.checked && !diff.disabled ? `${base}/stages/${stage.name}/diff` : `${base}/artifacts/${stage.ir}`);
    const text = await (await request(path)).text();
    if (path !== latest) return;
    lines = text.split("\n").filter(Boolean);
    render();
  }

  function render() {
    const left = lines.filter((line) => line.includes(state.filter));
    const code = h("pre", { tabindex: 0, "aria-label": `IR after ${state.name}` });
    const more = h("button", { type: "button", onclick: () => extend() });
    function extend() {
      code.append(...left.splice(0, PAGE_LINES).map((line) => highlighted(line, latest.endsWith("/diff"))));
      fill(more, `Show more (${left.length.toLocaleString("en")} lines left)`).hidden = !left.length;
    }
    fill(view, left.length ? [code, more] : faint(lines.length ? "No line has that." : "This stage changed nothing."));
    extend();
  }

  load();
  const filter = h("input", { type: "search", oninput: () => ((state.filter = filter.value), render()) });
  const picker = choice("Stage", stages.map(({ name }) => name), (name) => ((state.name = name), load()), state.name);
  return [h("div", { class: "row" }, picker, h("label", null, diff, " Only what it changed"), h("label", null, "Lines with ", filter)), view];
}
