"""The float model in the form that is quantized: simplified, in float32, and in ops that ONNX has."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from converters.diagnostics import Code, ConversionError, error
from converters.engines.reference import Arrays, Reference
from converters.importers.bound_model import BoundModel, seeded_references
from converters.importers.source import Source
from converters.ir import Graph, Module, Value, ops, parameter
from converters.ir.builder import building
from converters.ir.rewrite import in_every_region, inline_region, rewrite_graph
from converters.ir.types import BF16, F16, F32, F64, is_float
from converters.passes import PassContext, reporting, rewriting
from converters.passes.blocks import expand_blocks
from converters.passes.constant_scatters import join_constant_scatters
from converters.passes.fold_batch_norm import fold_batch_norm
from converters.passes.fuse_normalizations import fuse_normalizations
from converters.passes.legalize import legalize
from converters.passes.narrow_types import narrow_types, without_half_rounding
from converters.passes.slice_parts import slice_parts
from converters.quantizer.bounds import bookkeeping
from converters.quantizer.layers import Layers
from converters.quantizer.masks import MASK_LIKE, is_added_to_logits, rewrite_masks
from converters.quantizer.simulator import Simulator
from converters.report import OutputError
from converters.targets.compiler import SIMPLIFY, Compiler
from converters.targets.onnx.legality import LEGALITY
from converters.verify.comparison import default_tolerance
from converters.verify.judge import Judge, Trial


def require_float(graph: Graph) -> None:
    if ops.is_quantized(graph):
        hint = 'Drop the option "quantize".'
        raise ConversionError(error(Code.INVALID_OPTION, "The model is quantized already.", hint))


def _in_float32(graph: Graph, context: PassContext) -> Graph:
    """Computes a float16 or float64 model in float32. The inputs and outputs keep their types."""
    if all(x.dtype not in (F16, F64) for x in (*graph.inputs.values(), *graph.all_ops)):
        return in_every_region(without_half_rounding, graph)
    inner = in_every_region(without_half_rounding, narrow_types(graph, context, {F16: F32, F64: F32}, "the quantizer"))
    inputs = {name: parameter(x.type) for name, x in graph.inputs.items()}
    with building():
        results = inline_region(inner, [x.astype(F32) if is_float(x.dtype) else x for x in inputs.values()])
        outputs = {name: x.astype(old.dtype) for (name, old), x in zip(graph.outputs.items(), results, strict=True)}
    return Graph(inputs, outputs)


def _as_dense_layers(graph: Graph) -> Graph:
    """Drops the batch axes of a product's constant if they have length 1, so that it is quantized as weights."""

    def rewrite(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim is not ops.matmul or not (weights := op.operands[1]).is_constant or weights.rank == 2:
            return None
        is_one_matrix = all(length == 1 for length in weights.shape[:-2])
        return op.with_operands(new[op.operands[0]], weights.reshape(weights.shape[-2:])) if is_one_matrix else None

    return rewrite_graph(graph, rewrite)


_PASSES = [
    reporting(_in_float32),
    rewriting(join_constant_scatters),
    rewriting(slice_parts),
    rewriting(fuse_normalizations),
    *SIMPLIFY,
    rewriting(_as_dense_layers),
    rewriting(fold_batch_norm),
    reporting(legalize, LEGALITY),
]


def legal_form(graph: Graph) -> Graph:
    """Simplifies a graph and legalizes it for ONNX, with the same results. Raises ConversionError."""
    module, context = Module.of(graph), PassContext()
    for one in _PASSES:
        module = one.run(module, context)
    if context.errors:
        raise ConversionError(*context.errors)
    return module.main


def expanded_legal_form(graph: Graph) -> Graph:
    """Returns the legal form, with block-quantized weights turned into floats."""
    return legal_form(in_every_region(expand_blocks, graph))


def layers_in(legal: Graph, samples: Sequence[Arrays], compiler: Compiler[Any], simulator: Simulator) -> Layers:
    def peaks(graph: Graph, values: Sequence[Value]) -> dict[Value, float]:
        histograms, _ = simulator.observe(graph, {x: x for x in values}, {}, samples)
        return {x: max(-seen.low, seen.high) for x, seen in histograms.items()}

    mask_inputs = [
        x
        for name, x in legal.inputs.items()
        if is_float(x.dtype) and any((one[name] <= MASK_LIKE).any() for one in samples)
        if is_added_to_logits(legal, x)
    ]
    masks = rewrite_masks(legal, mask_inputs, bookkeeping(legal, samples), peaks, compiler.takes_floats)
    return Layers(replace(masks, graph=legalize(masks.graph, PassContext(), LEGALITY)), samples)


def require_same_results(
    source: Source, module: Module, legal: Graph, samples: Sequence[Arrays], simulator: Simulator
) -> None:
    """Checks the float graph against the source, since the artifact is verified only against the quantized model."""
    reference, results = seeded_references(source, module)[0], simulator.run(legal, samples)
    for sample, expected, actual in zip(samples, reference.run_all(samples), results, strict=True):
        model = BoundModel.for_sample(source, module, sample)
        dtypes = [x.dtype for x in (*model.graph.inputs.values(), *model.graph.all_ops)]
        judge = Judge(model.graph, default_tolerance([*dtypes, BF16 if source.has_bfloat16 else F32]))
        require_passed(judge.with_leeway(Trial(sample, *map(model.as_in_graph, (expected, actual)))), reference)


def require_passed(outputs: Sequence[OutputError], reference: Reference) -> None:
    if wrong := next((output for output in outputs if not output.passed), None):
        message = f'Even in float, output "{wrong.name}" is not what {reference.name} computes.'
        hint = "Convert the model without `quantize` to find the node."
        if reference.faults:
            hint = f'At "{reference.faults[0].node}", {reference.faults[0].what}. {reference.faults[0].remedy}'
        raise ConversionError(error(Code.VERIFICATION_MISMATCH, message, hint))
