"""Writes model.c and model.h. The fixed parts come from c/, pasted in so that the model is one file."""

import re
from collections.abc import Iterator, Sequence
from string import Template

from converters.ir.types import is_float, rounded_up
from converters.loops.buffers import Buffer
from converters.loops.printer import INDENT, describe_origins
from converters.loops.program import Block, Branch, Node, Program, Step, While, steps_in
from converters.loops.statements import Call, walk
from converters.manifest import Extent, Manifest
from converters.targets.c_bundle import ChecksummedWeights, header_constants, pasted
from converters.targets.c_language import language_lines
from converters.targets.hexagon.kernels.record import FIXED_CODE, defined_in
from converters.targets.hexagon.kernels.table import HEADS, KERNELS, TRANSPOSE, language_kernels
from converters.targets.hexagon.printer import HexagonPrinter
from converters.targets.hexagon.vectors.printer import vector_lines
from converters.targets.padding_tables import PaddingTables

ALIGNMENT = defined_in("vector.h", "VECTOR_BYTES")

_HEADERS = {record.function: record.header for record in (*KERNELS, *language_kernels(), HEADS, TRANSPOSE)}
_PARAMETERS = (
    "const uint8_t *weights, uint8_t *workspace, uint8_t *scratch, "
    "const void *const inputs[], void *const outputs[], share part"
)
_ARGUMENTS = ("weights", "workspace", "scratch", "inputs", "outputs", "part")
_STEPS_TOGETHER = 32
_C = HexagonPrinter()


def _pointer_type(buffer: Buffer, written: bool) -> str:
    return f"{'' if written else 'const '}{_C.type_name(buffer.type.dtype)} *"


def _functions(steps: Sequence[Step]) -> Iterator[str]:
    """Yields a C function per step. A step with the same code as an earlier one calls it, to save compile time."""
    first_with: dict[str, str] = {}
    for step in steps:
        pointers = [f"{_pointer_type(x, written)}restrict {x.name}" for x, written in step.buffers.items()]
        parameters, names = ", ".join([*pointers, "share part"]), [*(x.name for x in step.buffers), "part"]
        body = "\n".join(_body_lines(step))
        first = first_with.setdefault(_without_names(f"{parameters}\n{body}", names), step.name)
        yield f"/* {describe_origins(step.origins) or 'A copy'} -> {step.result.type} */"
        yield f"static __attribute__((noinline)) void {step.name}({parameters}) {{"
        yield body if first == step.name else f"    {first}({', '.join(names)});"
        yield "}\n"


def _body_lines(step: Step) -> Iterator[str]:
    if not step.vector_body:
        yield from _C.block(step.body, INDENT)
        return
    yield "#if USE_HVX"
    yield from vector_lines(step.vector_body, INDENT)
    yield "#else"
    yield from _C.block(step.body, INDENT)
    yield "#endif"


def _without_names(code: str, names: Sequence[str]) -> str:
    places = {name: f"${place}" for place, name in enumerate(names)}
    return re.sub(r"\w+", lambda word: places.get(word[0], word[0]), code)


def _address(program: Program, x: Buffer, written: bool) -> str:
    if x.space == "scratch":
        return "scratch"
    place = f"{x.space}s[{x.number}]" if x.space in ("input", "output") else f"({x.space} + {program.places[x]})"
    return f"({_pointer_type(x, written)}){place}"


def _holds(program: Program, node: While | Branch) -> str:
    flag = f"*{_address(program, node.flag, written=False)}"
    return f"({flag}{node.comparison})" if isinstance(node, Branch) and node.comparison else flag


def _statements(program: Program, block: Block, indent: str, part: str) -> Iterator[str]:
    for node in block:
        if isinstance(node, Step):
            addresses = (_address(program, *use) for use in node.buffers.items())
            yield f"{indent}{node.name}({', '.join([*addresses, part])});"
            continue
        first, second = (_statements(program, inner, indent + INDENT, "WHOLE") for inner in node.blocks)
        holds = _holds(program, node)
        if isinstance(node, While):
            yield from (f"{indent}for (;;) {{", *first, f"{indent}{INDENT}if (!{holds}) break;", *second)
        else:
            yield from (f"{indent}if ({holds}) {{", *first, f"{indent}}} else {{", *second)
        yield f"{indent}}}"


def _guarded(program: Program, block: Block, guards: Sequence[str] = ()) -> Iterator[tuple[Node, Sequence[str]]]:
    """Yields each step and each outermost loop, with the conditions under which it runs."""
    for node in block:
        if isinstance(node, Branch):
            holds = _holds(program, node)
            yield from _guarded(program, node.then, [*guards, holds])
            yield from _guarded(program, node.otherwise, [*guards, f"!{holds}"])
        else:
            yield node, guards


def _cases(program: Program) -> dict[int, list[str]]:
    """Returns the switch case of each step.

    A control-flow loop runs whole in part 0 of its first step, so that callers can run each step once.
    """
    cases, number = {}, 0
    for node, guards in _guarded(program, program.body):
        lines = [f"{INDENT}case {number}:"]
        guards = ["part.index == 0", *guards] if isinstance(node, While) else guards
        if guards:
            lines.append(f"{INDENT * 2}if (!({' && '.join(guards)})) break;")
        cases[number] = [*lines, *_statements(program, [node], INDENT * 2, "part"), f"{INDENT * 2}break;"]
        number += len(list(steps_in([node])))
    return cases


def written_extents(program: Program) -> dict[Step, list[Extent]]:
    """Returns what each call of model_run_part may write. A loop runs whole as its first step."""

    def extent(x: Buffer) -> Extent:
        output, offset = (x.number, 0) if x.space == "output" else (None, program.places[x])
        return Extent(output=output, offset=offset, bytes=x.nbytes, holds_floats=is_float(x.type.dtype))

    extents = {}
    for steps in (list(steps_in([node])) for node, _ in _guarded(program, program.body)):
        written = dict.fromkeys(x for step in steps for x, is_written in step.buffers.items() if is_written)
        extents[steps[0]] = [extent(x) for x in written if x.space != "scratch"]
    return extents


def _switch(declaration: str, cases: Sequence[Sequence[str]]) -> Iterator[str]:
    yield f"static {declaration}(int step, {_PARAMETERS}) {{"
    yield f"    {', '.join(f'(void){name}' for name in _ARGUMENTS)};"
    yield "    switch (step) {"
    yield from (line for case in cases for line in case)
    yield "    }\n}\n"


def _dispatchers(program: Program) -> Iterator[str]:
    """Yields the dispatch functions. A long model gets several, since compile time grows faster than their length."""
    cases = _cases(program)
    numbers = list(cases)
    if len(numbers) <= _STEPS_TOGETHER:
        yield from _switch("void dispatch", list(cases.values()))
        return
    groups = [numbers[start : start + _STEPS_TOGETHER] for start in range(0, len(numbers), _STEPS_TOGETHER)]
    for index, group in enumerate(groups):
        yield from _switch(f"__attribute__((noinline)) void dispatch{index}", [cases[number] for number in group])
    yield f"static void dispatch(int step, {_PARAMETERS}) {{"
    for index, group in enumerate(groups):
        test = f"{'else if' if index else 'if'} (step < {group[-1] + 1})"
        yield f"    {test} dispatch{index}(step, {', '.join(_ARGUMENTS)});"
    yield "}\n"


def model_source(program: Program, tables: PaddingTables | None = None) -> str:
    calls = (statement for step in program.steps for statement in walk(step.body) if isinstance(statement, Call))
    headers = ["exact_floats.h", "parts.h", *(_HEADERS[one.function] for one in calls)]
    if any(step.vector_body for step in program.steps):
        headers.append("floats.h")
    return "\n".join(
        [
            '/* Generated by Lowerdeck. */\n#include "model.h"\n',
            pasted(FIXED_CODE, *headers),
            *_functions(program.steps),
            *_dispatchers(program),
            (FIXED_CODE / "entry.c").read_text(),
            *([tables.macros(), pasted(FIXED_CODE, "entry_sized.c")] if tables else []),
        ]
    )


def _step_ranges(program: Program) -> str:
    ranges = []
    for name in sorted(program.entries, key=lambda name: program.entries[name].number):
        own = [number for number, step in enumerate(program.steps) if step.entry == name]
        ranges.append(f"{{{own[0]}, {own[-1] + 1}}}," if own else "{0, 0},")
    return " ".join(ranges)


def model_header(program: Program, manifest: Manifest, weights: ChecksummedWeights) -> str:
    tables = PaddingTables.of(manifest)
    scratch_bytes = rounded_up(program.scratch_bytes, ALIGNMENT)
    staging_bytes = tables.staging_bytes if tables else 0
    sizes: dict[str, int | str] = {
        "ALIGNMENT": ALIGNMENT,
        **weights.constants,
        # It ends with one thread's scratch, into which a load of the last tensor's last vector may reach.
        "WORKSPACE_BYTES": program.workspace_bytes + staging_bytes + max(scratch_bytes, ALIGNMENT),
        "SCRATCH_BYTES": scratch_bytes,
        "STEP_COUNT": len(program.steps),
    }
    if program.state:
        sizes["STATE_BYTES"] = rounded_up(max(program.places[x] + x.nbytes for x in program.state), ALIGNMENT)
    if program.entries:
        sizes["STEPS_BY_ENTRY"] = _step_ranges(program) + " /* The first step of each, and the one after its last. */"
    constants = header_constants(program, sizes, _C.type_name) + (tables.header_lines() if tables else "")
    return Template((FIXED_CODE / "model.h.in").read_text()).substitute(constants=constants + language_lines(manifest))
