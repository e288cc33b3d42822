"""Checks a quantized or half-precision network layer by layer, since a fault in one hides in the noise of the whole.

A second artifact, the probe, has the tensors between layers as outputs. The reference computes each of those from the
probe's own values of the tensors before it. So no difference is handed on, and each layer must be right by itself.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np

from converters.engines.bundle import Bundle
from converters.engines.reference import Arrays
from converters.importers.source import Cut, LayeredSource, computed_name
from converters.ir import Array, Graph, TensorType, Value, ops
from converters.ir.types import is_float
from converters.report import OutputError
from converters.verify.judge import Judge, Trial

# Converts a part of the model as the whole was converted. Raises ConversionError.
ConvertPart = Callable[[Cut], AbstractContextManager[Bundle]]

_HIGHEST_RANK = 6  # That every target can give as an output.


_LARGEST_HALF, _SILENT_SCORE = 65504, -1e4
_MOST_BYTES = 1 << 29  # Of the probe's outputs on all samples.


@dataclass(frozen=True)
class LayerFindings:
    layers: int
    outputs: Sequence[Arrays]  # What the probe gave for the model's outputs, on the first samples.
    wrong: OutputError | None = None  # The first tensor that is.


def _ends_in_rounding(value: Value) -> bool:
    """A node may go on to clamp or reshape what it has rounded."""
    last = value
    while last.prim in (ops.clamp, ops.reshape, ops.flip_sign) and last.operands[0].origins == value.origins:
        last = last.operands[0]
    return ops.rounds_to_grid(last)


def quantized_tensors(source: LayeredSource) -> list[str]:
    """The results of the nodes that round to a grid."""
    names: dict[Value, str] = {}  # A node such as Identity gives a value a second name.
    for name in (name for node in source.nodes for name in node.gives):
        value = source.values.get(name)
        if value is not None and _ends_in_rounding(value) and value.rank <= _HIGHEST_RANK:
            names.setdefault(value, name)
    return list(names.values())


def layer_inputs(source: LayeredSource, graph: Graph) -> list[str]:
    """The floats that products read, which an artifact stores anyway, and those that a softmax would flatten."""
    starts = (op for op in graph.ops if ops.multiply_adds(op) or op.prim is ops.softmax)
    readers = {origin.node for op in starts for origin in op.origins}
    read = {name for node in source.nodes if node.name in readers for name in node.reads}
    names: dict[Value, str] = {}
    for name in (name for node in source.nodes for name in node.gives if name in read):
        value = source.values.get(name)
        if value is not None and is_float(value.dtype) and not value.is_constant and value.rank <= _HIGHEST_RANK:
            names.setdefault(value, name)
    return list(names.values())


def _with_masks_of(expected: Array, actual: Array) -> Array:
    """In float16, a mask of -3e38 becomes a lesser number that silences a score just as well."""
    if not is_float(actual.dtype) or actual.shape != expected.shape:
        return actual
    return np.where((expected < -_LARGEST_HALF) & (actual <= _SILENT_SCORE), expected, actual)


def check_layers(
    source: LayeredSource, tensors: Sequence[str], convert: ConvertPart, judge: Judge, samples: Sequence[Arrays]
) -> LayerFindings:
    """Raises EngineError or ConversionError if the probe can't be made or run."""
    nbytes = sum(source.values[name].type.nbytes for name in tensors)
    samples = samples[: max(_MOST_BYTES // (nbytes + 1), 1)]
    with convert(Cut(outputs=list(dict.fromkeys([*source.outputs, *tensors])))) as probe:
        probed, _ = probe.run_all(samples)

    layers = source.unchained(tensors)
    given = [{**sample, **{name: own[name] for name in tensors}} for sample, own in zip(samples, probed, strict=True)]
    graph, _ = layers.import_graph({name: TensorType(x.dtype, x.shape) for name, x in given[0].items()})
    assert graph
    layer_judge = replace(judge, graph=graph)
    tensor_of = {computed_name(name): name for name in tensors}
    findings = LayerFindings(len(tensors), [{name: own[name] for name in source.outputs} for own in probed])
    for number, expected in enumerate(layers.references[0].run_all(given)):
        actual = {name: probed[number][tensor_of.get(name, name)] for name in layers.outputs}
        actual = {name: _with_masks_of(expected[name], x) if name in tensor_of else x for name, x in actual.items()}
        results = layer_judge.with_leeway(Trial(given[number], expected, actual))
        if wrong := next((output for output in results if not output.passed), None):
            update = {"name": tensor_of.get(wrong.name, wrong.name), "sample": number}
            return replace(findings, wrong=wrong.model_copy(update=update))
    return findings
