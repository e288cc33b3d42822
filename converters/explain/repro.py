"""The reproducer: the nodes at fault alone, with inputs, failing as the whole model did."""

from collections.abc import Mapping

from converters.diagnostics import Code, Diagnostic
from converters.explain.parts import Parts, holder_of
from converters.formats.npz import save_arrays
from converters.importers.source import Cut, CuttableSource, SourceNode
from converters.ir import Array, Graph, TensorType, parameter
from converters.ir.symbols import example_of, is_symbolic
from converters.report import Repro
from converters.verify.seeded import seeded_inputs

INPUTS = "repro.npz"

_MOST_CAUSES = 10
_ABOUT_A_NODE = {
    *(Code.UNSUPPORTED_OPERATOR, Code.UNSUPPORTED_TYPE, Code.INVALID_NODE, Code.DYNAMIC_OPERAND),
    *(Code.NOT_LEGALIZABLE, Code.INVALID_SCALE, Code.NEEDS_FLOAT, Code.UNBOUND_DIMENSION),
}


def keep_repro(parts: Parts, part: CuttableSource, inputs: Mapping[str, Array] | None) -> None:
    recorder, model = parts.whole.recorder, f"repro{part.suffix}"
    if inputs is not None and part.save(recorder.out / model):
        save_arrays(recorder.out / INPUTS, inputs)
        recorder.keep_files(model, INPUTS)
        defaults = type(parts.whole.compiler.options)().model_dump(mode="json")
        options = {key: x for key, x in parts.whole.options_for_parts.items() if x != defaults[key] and key != "dims"}
        recorder.report.repro = Repro(
            model=model, nodes=list(dict.fromkeys(node.name for node in part.nodes)), options=options
        )


def explain_refusal(parts: Parts) -> None:
    """Takes one node for each cause."""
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
        bound = {} if parts.whole.symbols.examples else {"input_shapes": shapes, "dims": {}}
        with parts.whole.of_part(part, None, verify=False, **bound) as attempt:
            again = {(found.code, found.op) for found in attempt.recorder.report.errors}
        if all((found.code, found.op) in again for found, _ in chosen):
            inputs = {name: parameter(TensorType(values[name].dtype, tuple(shape))) for name, shape in shapes.items()}
            keep_repro(parts, part, seeded_inputs(Graph(inputs, {}), gentle=True))
            return
