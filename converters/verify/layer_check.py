"""Checks a quantized or half-precision network layer by layer, since a fault in one hides in the noise of the whole.

A second artifact, the probe, has the tensors between layers as outputs. The reference computes each of those from the
probe's own values of the tensors before it. So no error propagates, and each layer must be right by itself.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, count, groupby

import numpy as np

from converters.diagnostics import ConversionError
from converters.engines.reference import Arrays
from converters.importers.bound_model import BoundModel
from converters.importers.graph_source import GraphSource
from converters.importers.run_time import RunTime
from converters.importers.source import Cut, LayeredSource, Source, computed_name
from converters.ir import Array, Graph, Module, TensorType, Value, ops
from converters.ir.module import own_outputs
from converters.ir.symbols import Size, Symbols, size_at
from converters.ir.types import is_float
from converters.passes.padding.binding import bind_sizes
from converters.report import OutputError
from converters.verify.evidence import LEAST_DB, margin_db
from converters.verify.judge import Trial
from converters.verify.scenario import CheckedCall, ConvertPart

_HIGHEST_RANK = 5  # The highest rank that every target can return as an output.


_LARGEST_HALF, _SILENT_SCORE = 65504, -1e4
_MOST_BYTES = 1 << 29  # The limit on the probe's outputs, over all samples.


@dataclass(frozen=True)
class LayerFindings:
    layers: int
    outputs: Sequence[Arrays]  # What the probe gave for the model's outputs, on the first samples.
    wrong: OutputError | None = None  # The first wrong tensor.
    are_telling: bool = False  # Every layer was compared well above its own rounding noise.


def _ends_in_rounding(value: Value) -> bool:
    """True if a node's result is quantized. The node may clamp or reshape it after the rounding."""
    last = value
    while last.prim in (ops.clamp, ops.reshape, ops.flip_sign) and last.operands[0].origins == value.origins:
        last = last.operands[0]
    return ops.rounds_to_grid(last)


def _can_be_given(value: Value, source: Source) -> bool:
    """True if the probe can return this tensor, and the reference can take it.

    A file's runtime decides data-dependent sizes anew, so there such a tensor is checked with what follows it.
    """
    sizes = [size for size in value.shape if isinstance(size, Size) and not isinstance(source, GraphSource)]
    return value.rank <= _HIGHEST_RANK and all(size.symbols.measured.isdisjoint(size.names) for size in sizes)


def quantized_tensors(source: LayeredSource) -> list[str]:
    """Returns the results of the nodes that quantize or requantize."""
    names: dict[Value, str] = {}  # A node such as Identity gives a value a second name.
    for name in (name for node in source.nodes for name in node.gives):
        value = source.values.get(name)
        if value is not None and _ends_in_rounding(value) and _can_be_given(value, source):
            names.setdefault(value, name)
    return list(names.values())


def layer_inputs(source: LayeredSource, graph: Graph) -> list[str]:
    """Returns the float inputs of products, which an artifact stores anyway, and of the ops that hide errors."""
    starts = (op for op in graph.ops if ops.multiply_adds(op) or op.prim in (ops.softmax, ops.argsort))
    readers = {origin.node for op in starts for origin in op.origins}
    read = {name for node in source.nodes if node.name in readers for name in node.reads}
    names: dict[Value, str] = {}
    for name in (name for node in source.nodes for name in node.gives if name in read):
        value = source.values.get(name)
        if value is not None and is_float(value.dtype) and not value.is_constant and _can_be_given(value, source):
            names.setdefault(value, name)
    return list(names.values())


def _with_masks_of(expected: Array, actual: Array) -> Array:
    """Treats masked scores as equal. In float16 a mask of −3e38 becomes a smaller number that masks just as well."""
    if not is_float(actual.dtype) or actual.shape != expected.shape:
        return actual
    return np.where((expected < -_LARGEST_HALF) & (actual <= _SILENT_SCORE), expected, actual)


def _affordable(calls: Sequence[CheckedCall], values: Sequence[Value]) -> Sequence[CheckedCall]:
    def bytes_at(model: BoundModel) -> int:
        sizes = {name: most for name, (_, most) in model.module.symbols.ranges.items()} | model.sizes
        return sum(size_at(x.size, sizes) * x.dtype.itemsize for x in values)

    sizes = (bytes_at(call.subject.model) for call in calls)
    return calls[: max(sum(total <= _MOST_BYTES for total in accumulate(sizes)), 1)]


def _bound_to(
    layers: Source, sample: Arrays, whole: BoundModel, measured: Mapping[str, int], with_grids: bool
) -> BoundModel:
    """`measured` holds the data-dependent sizes that the probe found for this sample."""
    if isinstance(layers, GraphSource) and measured:
        graph = Graph(layers.module.main.inputs, own_outputs(layers.module.main))
        static = layers.like(Module.of(bind_sizes(graph, {**whole.sizes, **measured})))
        return BoundModel(static, static.module, {})
    types = {one.name: TensorType(sample[one.name].dtype, sample[one.name].shape) for one in layers.inputs}
    bounds = {origin.node: whole.module.symbols.ranges[name][1] for name, origin in whole.module.measures.items()}
    module, found = layers.import_module(types, RunTime(Symbols(keeps_choices=True), bounds), with_grids)
    if module is None or any(one.severity == "error" for one in found):
        raise ConversionError(*found)
    return BoundModel(layers, module, whole.sizes if layers.module else {})


def check_layers(
    source: LayeredSource,
    tensors: Sequence[str],
    convert: ConvertPart,
    calls: Sequence[CheckedCall],
    margin: float,
    with_grids: bool,
) -> LayerFindings:
    """Compares each layer on the probe's inputs to it. Raises EngineError or ConversionError if the probe fails.

    A layer is wrong if its error is over `margin` times what is allowed. `with_grids` says that the target rounds an
    integer model's layers in its own way.
    """
    calls = _affordable(calls, [source.values[name] for name in tensors])
    with convert(Cut(outputs=list(dict.fromkeys([*source.outputs, *tensors])))) as probe:
        results, _ = probe.run_calls([call.call for call in calls])
    if failure := next((result.failure for result in results if result.failure), None):
        raise ConversionError(failure)
    probed = list(zip(calls, results, strict=True))
    outputs = [call.subject.model.as_in_graph({x: own.outputs[x] for x in source.outputs}) for call, own in probed]
    layers, tensor_of = source.unchained(tensors), {computed_name(name): name for name in tensors}
    numbers, are_telling = count(), True
    for (subject, measured), group in groupby(probed, lambda pair: (pair[0].subject, pair[1].measured)):
        pairs = [({**call.inputs, **{name: own.outputs[name] for name in tensors}}, own.outputs) for call, own in group]
        model = _bound_to(layers, pairs[0][0], subject.model, measured, with_grids)
        judge, all_expected = (
            replace(subject.judge, graph=model.graph),
            model.references[0].run_all([x for x, _ in pairs]),
        )
        for (given, own), expected, number in zip(pairs, all_expected, numbers, strict=False):
            actual = model.as_in_graph({name: own[tensor_of.get(name, name)] for name in layers.outputs})
            actual |= {name: _with_masks_of(expected[name], actual[name]) for name in tensor_of}
            compared = judge.with_leeway(trial := Trial(given, expected, actual))
            are_telling &= all(margin_db(x, trial) >= LEAST_DB for x in compared)
            failing = (x for x in compared if not x.passed)
            if wrong := next((x for x in failing if x.error_ratio is None or x.error_ratio > margin), None):
                update = {"name": tensor_of.get(wrong.name, wrong.name), "sample": number}
                return LayerFindings(len(tensors), outputs, wrong.model_copy(update=update))
    return LayerFindings(len(tensors), outputs, are_telling=are_telling)
