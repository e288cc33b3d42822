"""Moves dense layers and convolutions with float weights to the vector unit, in a model whose other weights are packed.

A float matrix becomes the sum of three *planes* of 8 bits each, which `hvx_projection` takes as one matrix with three
times the outputs. That keeps 23 bits of each block's largest weight, as the kernel does of its activations.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

import numpy as np

from converters.ir import Array, Graph, Module, Value, constant, ops
from converters.ir.rewrite import in_every_region, rewrite_graph
from converters.ir.types import F32, I32, U8, compact
from converters.passes import PassContext
from converters.targets.hexagon.kernels.projection import LANES

_PLANES = 3
_ZERO = 128
_LARGEST_DIGITS, _ALL_ZEROS = 0x7F7F7F, 0x808080
_LEAST_WORK = 1 << 10  # Multiply-adds. Fewer are done sooner than their rows are prepared.
_LARGEST_WEIGHT, _SMALLEST_PEAK = 2.0**60, 2.0**-60  # Between them, no plane's scale leaves float32's range.
_MOST_DENSITY = 0.25  # The share of its depth that the widest band of a filter bank may have.
_MOST_ELEMENTS = 1 << 26  # In a layer's windows or its planes' products. More could exhaust the address space.

_Splitter = Callable[[Value, bool, int], list[Value]]


def _planes(weights: Array) -> list[Value]:
    """Splits [experts, outputs, depth] into a packed matrix whose rows are [experts, planes, outputs]."""
    experts, outputs, depth = weights.shape
    blocks = np.pad(weights.astype(F32), [(0, 0), (0, 0), (0, -depth % LANES)]).reshape(experts, outputs, -1, LANES)
    peaks = np.abs(blocks).max(-1)
    exponents = np.frexp(np.maximum(peaks, _SMALLEST_PEAK**1.5) / _LARGEST_DIGITS)[1]
    digits = np.rint(np.ldexp(blocks, -exponents[..., None])).astype(I32) + _ALL_ZEROS
    packed = np.stack([(digits >> 8 * plane).astype(U8) for plane in range(_PLANES)], axis=1)
    scales = np.stack([np.ldexp((peaks > 0).astype(F32), exponents + 8 * plane) for plane in range(_PLANES)], axis=1)
    shape = experts * _PLANES * outputs, scales.shape[-1]
    return [constant(packed.reshape(*shape, LANES)), constant(scales.reshape(shape)), ops.full(shape, _ZERO, U8)]


def _sum_of_planes(products: Value) -> Value:
    outputs = products.static_shape[-1] // _PLANES
    low, middle, high = (products[..., plane * outputs : (plane + 1) * outputs] for plane in range(_PLANES))
    return low + middle + high


def _by_bands(x: Value, weights: Array) -> Value | None:
    """Applies a filter bank, in which each output reads one short run of the terms, in exact floats.

    Fixed point would lose a weak band beside a strong one, and the bands of a power spectrum span 80 dB.
    """
    (outputs, depth), is_used = weights.shape, weights != 0
    firsts, ends = is_used.argmax(1), depth - is_used[:, ::-1].argmax(1)
    width = int((ends - firsts)[is_used.any(1)].max())
    if width > _MOST_DENSITY * depth:
        return None
    places = np.minimum(firsts, depth - width)[:, None] + np.arange(width)
    columns = ops.gather(x.reshape((-1, depth)).transpose((1, 0)), constant(places, I32), axis=0)
    sums = ops.sum_(columns * constant(np.take_along_axis(weights, places, 1)[..., None], F32), [1])
    return sums.reshape((outputs, -1)).transpose((1, 0)).reshape((*x.shape[:-1], outputs))


def _float_weights(op: Value) -> Value | None:
    """Returns the op's stored float weights, if it is worth moving."""
    if op.prim in (ops.project, ops.project_by_expert) and op.attrs["bits"] is None:
        (weights,) = ops.matrix_of(op)
    elif (op.prim is ops.conv and op.attrs["groups"] == 1) or (op.prim is ops.matmul and op.operands[1].rank == 2):
        weights = op.operands[1]
    else:
        return None
    if op.dtype != F32 or not weights.is_constant or compact(weights.array).shape != weights.shape:
        return None
    if op.prim is not ops.project_by_expert:
        outputs, depth = op.static_shape[-1], weights.static_size // op.static_shape[-1]
        is_huge = op.static_size // outputs * max(depth, _PLANES * outputs) > _MOST_ELEMENTS
        if depth < LANES // 2 or op.static_size * depth < _LEAST_WORK or is_huge:
            return None
    return weights if _SMALLEST_PEAK < np.maximum(weights.array.max(), -weights.array.min()) < _LARGEST_WEIGHT else None


def _rows_of(weights: Value, is_transposed: bool) -> Array:
    return weights.array.T if is_transposed else weights.array.reshape(weights.static_shape[0], -1)


def _planes_of(weights: Value, is_transposed: bool, experts: int) -> list[Value]:
    rows = _rows_of(weights, is_transposed)
    return _planes(rows.reshape(experts, -1, rows.shape[1]))


def _on_vectors(op: Value, operands: Sequence[Value], weights: Value, planes_of: _Splitter) -> Value:
    x, is_transposed = operands[0], op.prim is ops.matmul
    if op.prim is ops.project_by_expert:
        planes = planes_of(weights, False, op.attrs["experts"])
        return _sum_of_planes(op.with_operands(ops.in_whole_blocks(x, LANES), *operands[1:3], *planes, bits=8))
    if op.prim is ops.conv:
        window = op.attrs["window"]
        x = ops.concat(*window.taps(ops.pad(x, pads=window.tensor_pads, value=0)), axis=x.rank - 1)
    if (product := _by_bands(x, _rows_of(weights, is_transposed))) is None:
        planes, used = planes_of(weights, is_transposed, 1), operands[1] if op.prim is ops.project else None
        product = _sum_of_planes(ops.projection(ops.in_whole_blocks(x, LANES), planes, 8, used))
    return product + operands[2] if op.prim is ops.conv else product


def vectorize_float_layers(module: Module, context: PassContext) -> Module:
    """Rewrites the float layers of a packed model, and float experts in any model, since they have no scalar kernel.

    %1 = matmul(%x, f32[400,402])    →    %0 = project(pad(%x), …, u8[1206,13,32], …, bits=8)
                                          %1 = %0[..., :402] + %0[..., 402:804] + %0[..., 804:]
    """
    everything = [op for graph in module.entries.values() for op in graph.all_ops]
    is_packed = any(op.prim in ops.MATRIX_READERS and op.attrs["bits"] for op in everything)
    if not is_packed and not any(op.prim is ops.project_by_expert for op in everything):
        return module

    planes_of = cache(_planes_of)  # Layers that share their weights share their planes.

    def rewrite(op: Value, new: Mapping[Value, Value]) -> Value | None:
        weights = _float_weights(op) if is_packed or op.prim is ops.project_by_expert else None
        return None if weights is None else _on_vectors(op, [new[x] for x in op.operands], weights, planes_of)

    def transform(graph: Graph) -> Graph:
        return rewrite_graph(graph, rewrite)

    return module.map(lambda graph: in_every_region(transform, graph))
