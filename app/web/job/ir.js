// A stage's IR, highlighted, or what the stage changed.

import { amend } from "../address.js";
import { getText } from "../api.js";
import { whole } from "../format.js";
import { Loaded, useResource } from "../loading.js";
import { html, useMemo, useState } from "../view.js";
import { Choice, Search } from "../widgets.js";

const PAGE_LINES = 400;
const LONGEST_LINE = 2000;
const CHANGES = { "+": "added", "-": "removed" };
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

function Line({ line, isDiff }) {
  const text = line.length > LONGEST_LINE ? `${line.slice(0, LONGEST_LINE)}…` : line;
  const parts = [];
  let end = 0;
  for (const match of text.matchAll(TOKENS)) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name]);
    parts.push(text.slice(end, match.index), html`<span class="t-${kind}">${match[0]}</span>`);
    end = match.index + match[0].length;
  }
  return html`<div class=${isDiff ? CHANGES[text[0]] : null}>${parts}${text.slice(end) || " "}</div>`;
}

function Listing({ text, filter, stage, isDiff }) {
  const [count, setCount] = useState(PAGE_LINES);
  const lines = useMemo(() => text.split("\n").filter((line) => line && line.includes(filter)), [text, filter]);
  const shown = useMemo(() => lines.slice(0, count).map((line) => html`<${Line} line=${line} isDiff=${isDiff} />`), [lines, count]);
  if (!lines.length) return html`<p class="faint">${text.trim() ? "No line contains that text." : "This stage changed nothing."}</p>`;
  return html`
    <pre tabindex="0" aria-label=${`IR after ${stage}`}>${shown}</pre>
    ${lines.length > count && html`
      <button type="button" class="repeats" onClick=${() => setCount(count + PAGE_LINES)}>Show more (${whole(lines.length - count)} lines left)</button>`}`;
}

export function Ir({ job, query }) {
  const stages = job.report.stages.filter((one) => one.ir);
  const named = (name) => stages.find((one) => one.name === name);
  const wrong = named(job.report.first_wrong?.stage);
  const stage = named(query.stage) ?? wrong ?? stages[0];
  const isFirst = stage === stages[0];
  const isDiff = !isFirst && (query.diff ? query.diff === "true" : stage === wrong);
  const base = `v1/jobs/${job.id}`;
  const resource = useResource(isDiff ? `${base}/stages/${stage.name}/diff` : `${base}/artifacts/${stage.ir}`, { read: getText });
  const listing = (text) => html`<${Listing} text=${text} filter=${query.lines ?? ""} stage=${stage.name} isDiff=${isDiff} />`;
  return html`
    <div class="row">
      <${Choice} label="Stage" name="stage" value=${stage.name} values=${stages.map((one) => one.name)} />
      <label>
        <input type="checkbox" checked=${isDiff} disabled=${isFirst} onChange=${(event) => amend({ diff: event.target.checked })} />
        Only what it changed
      </label>
      <${Search} label="Lines with" name="lines" value=${query.lines} />
    </div>
    <${Loaded} resource=${resource}>${listing}<//>`;
}
