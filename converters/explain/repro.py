"""The reproducer: the nodes at fault alone, failing as the whole model did.

People attach it to bug reports, so it has seeded weights and inputs. The user's own go into it only on request.
"""

import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

from converters.diagnostics import Code, ConversionError, Diagnostic, NodeError, warning
from converters.explain.attempt import Attempt
from converters.explain.parts import Parts, holder_of
from converters.formats.npz import save_arrays
from converters.formats.reseeding import reseed
from converters.importers.formats import open_source
from converters.importers.open_inputs import open_dimension_names
from converters.importers.source import Cut, CuttableSource, Source, SourceNode
from converters.ir import Array, Graph, TensorType, parameter
from converters.ir.symbols import example_of, is_symbolic
from converters.options import Options, Scope
from converters.report import Repro
from converters.verify.seeded import seeded_inputs

INPUTS = "repro.npz"

_MOST_CAUSES = 10
_MOST_NODES = 40  # More would be a share of the model, and no longer the nodes at fault.
_ABOUT_A_NODE = {
    *(Code.UNSUPPORTED_OPERATOR, Code.UNSUPPORTED_TYPE, Code.INVALID_NODE, Code.DYNAMIC_OPERAND),
    *(Code.NOT_LEGALIZABLE, Code.INVALID_SCALE, Code.NEEDS_FLOAT, Code.UNBOUND_DIMENSION),
}


def _saved(part: CuttableSource, path: Path, data: Literal["seeded", "own"]) -> Source | None:
    with suppress(ConversionError, NodeError, ValueError):
        if part.save(path):
            if data == "seeded":
                reseed(path)
            return open_source(path)
    return None


def keep_repro(
    parts: Parts,
    part: CuttableSource,
    own_inputs: Mapping[str, Array] | None,
    failing_inputs: Callable[[Source, Mapping[str, Array] | None], Mapping[str, Array] | None],
    changes: Mapping[str, Any] = {},
) -> None:
    """Saves a part as the reproducer, if it still fails.

    `failing_inputs` converts a candidate, by default on seeded inputs, and returns those on which it fails.
    """
    whole, name = parts.whole, f"repro{part.suffix}"
    recorder, may_be_own = whole.recorder, whole.compiler.options.repro_data == "own"
    if len(part.nodes) > _MOST_NODES and not may_be_own:
        _explain_absence(whole, f"The fault shows only with {len(part.nodes):,} of the model's nodes")
        return
    for data in ("seeded", "own") if may_be_own else ("seeded",):
        with tempfile.TemporaryDirectory() as folder:
            candidate = _saved(part, path := Path(folder, name), data)
            if candidate and (inputs := failing_inputs(candidate, own_inputs if data == "own" else None)) is not None:
                shutil.copyfile(path, recorder.out / name)
                break
    else:
        if not may_be_own:
            _explain_absence(whole, "The fault does not show with seeded weights and inputs")
        return
    save_arrays(recorder.out / INPUTS, inputs)
    recorder.keep_files(name, INPUTS)
    defaults = type(whole.compiler.options)().model_dump(mode="json")
    nodes, options = list(dict.fromkeys(node.name for node in part.nodes)), {**whole.options_for_parts, **changes}
    names = {*open_dimension_names(part.inputs, Options()), *(name for x in part.nodes for name in (x.name, *x.holds))}
    options["max_dims"] = {name: most for name, most in options["max_dims"].items() if holder_of(name, names)}
    options = {key: x for key, x in options.items() if x != defaults[key] and key != "dims"}
    recorder.report.repro = Repro(model=name, nodes=nodes, options=options, data=data)


def _explain_absence(whole: Attempt, why: str) -> None:
    hint = "With repro_data=own it is written with your weights, and with values computed from your samples."
    whole.recorder.report.diagnostics.append(warning(Code.NO_REPRODUCER, f"{why}, so there is no reproducer.", hint))


def explain_refusal(parts: Parts) -> None:
    """Makes a reproducer with one refused node for each cause."""
    nodes = {name: node for node in parts.source.nodes for name in (*node.holds, node.name)}
    alike = {(node.name, node.op): node for node in parts.source.nodes}  # Ops of an MLIR module may share a name.
    examples: dict[tuple[object, ...], tuple[Diagnostic, SourceNode]] = {}
    for found in parts.whole.recorder.report.errors:
        if found.code in _ABOUT_A_NODE and (name := holder_of(found.node or "", nodes)):
            examples.setdefault(found.cause, (found, alike.get((name, found.op or ""), nodes[name])))
    chosen = list(examples.values())[:_MOST_CAUSES]
    if not chosen:
        return
    outputs = list(dict.fromkeys(tensor for _, node in chosen for tensor in node.gives))
    values = parts.source.values
    edge = [x for x in parts.behind(outputs, through_points=False) if x in parts.points and x not in outputs]
    types = {name: values[name].type for name in edge if not is_symbolic(values[name].shape)}
    for cut in (Cut(list(types), outputs, types), Cut(outputs=outputs)):
        part = parts.source.part(cut)
        shapes = {x.name: list(map(example_of, values[x.name].shape)) for x in part.inputs}
        inputs = {name: parameter(TensorType(values[name].dtype, tuple(shape))) for name, shape in shapes.items()}
        refused_on = partial(_refused_on, parts.whole, [found for found, _ in chosen], Graph(inputs, {}))
        if refused_on(part, None) is not None:
            keep_repro(parts, part, None, refused_on, _without_llm(parts.whole))
            return


def _without_llm(whole: Attempt) -> dict[str, Any]:
    """Returns the options that turn `llm` off, since a few nodes of a decoder are not a decoder."""
    options = whole.compiler.options
    return {"llm": False, **dict.fromkeys(options.names_in(Scope.NEEDS_LLM))}


def _refused_on(
    whole: Attempt, refusals: Sequence[Diagnostic], interface: Graph, part: Source, _: object
) -> Mapping[str, Array] | None:
    shapes = {name: x.static_shape for name, x in interface.inputs.items()}
    bound = (
        {"input_shapes": shapes, **_without_llm(whole)}
        if whole.compiler.options.llm
        else whole.options_for_shapes(shapes)
    )
    with whole.of_part(part, None, verify=False, **bound) as attempt:
        again = {(found.code, found.op) for found in attempt.recorder.report.errors}
    return seeded_inputs(interface, gentle=True) if all((x.code, x.op) in again for x in refusals) else None
