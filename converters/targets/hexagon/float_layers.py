"""Moves dense layers and convolutions with float weights to the vector unit, in a model whose other weights are packed.

A float matrix becomes the sum of three *planes* of 8 bits each, which `hvx_projection` takes as one matrix with three
times the outputs. That keeps 23 bits of each block's largest weight, as the kernel does of its activations.
"""

from collections.abc import Mapping

import numpy as np

from converters.ir import Array, Graph, Module, Value, constant, ops
from converters.ir.rewrite import in_every_region, rewrite_graph
from converters.ir.types import F32, I32, U8, compact
from converters.passes import PassContext
from converters.targets.hexagon.kernels.projection import LANES

_PLANES = 3
_ZERO = 128
_LARGEST_DIGITS, _ALL_ZEROS = 0x7F7F7F, 0x808080
_LEAST_WORK = 1 << 14  # Multiply-adds. Fewer are done sooner than their rows are prepared.
_LARGEST_WEIGHT, _SMALLEST_PEAK = 2.0**60, 2.0**-60  # Between them, no plane's scale leaves float32's range.
_MOST_DENSITY = 0.25  # The share of its depth that the widest band of a filter bank may have.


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


def _dense_layer(x: Value, weights: Array, used: Value | None = None) -> Value:
    if (filtered := _by_bands(x, weights)) is not None:
        return filtered
    return _sum_of_planes(ops.projection(ops.in_whole_blocks(x, LANES), _planes(weights[None]), 8, used))


def _has_float_weights(op: Value) -> bool:
    if op.prim in (ops.project, ops.project_by_expert) and op.attrs["bits"] is None:
        (weights,) = ops.matrix_of(op)
    elif (op.prim is ops.conv and op.attrs["groups"] == 1) or (op.prim is ops.matmul and op.operands[1].rank == 2):
        weights = op.operands[1]
    else:
        return False
    if op.dtype != F32 or not weights.is_constant or compact(weights.array).shape != weights.shape:
        return False
    is_worth_it = op.prim is ops.project_by_expert or (
        weights.static_size // op.static_shape[-1] >= LANES // 2 and (ops.multiply_adds(op) or 0) >= _LEAST_WORK
    )
    return is_worth_it and _SMALLEST_PEAK < np.maximum(weights.array.max(), -weights.array.min()) < _LARGEST_WEIGHT


def _on_vectors(op: Value, x: Value, *others: Value) -> Value:
    if op.prim is ops.matmul:
        return _dense_layer(x, others[0].array.T)
    if op.prim is ops.conv:
        (filters, bias), window = others, op.attrs["window"]
        windows = ops.concat(*window.taps(ops.pad(x, pads=window.tensor_pads, value=0)), axis=x.rank - 1)
        return _dense_layer(windows, filters.array.reshape(op.static_shape[-1], -1)) + bias
    if op.prim is ops.project:
        return _dense_layer(x, others[2].array, others[0])
    used, chosen, weights = others
    planes = _planes(weights.array.reshape(op.attrs["experts"], op.static_shape[-1], -1))
    return _sum_of_planes(op.with_operands(ops.in_whole_blocks(x, LANES), used, chosen, *planes, bits=8))


def vectorize_float_layers(module: Module, context: PassContext) -> Module:
    """Rewrites the float layers of a packed model, and float experts in any model, since they have no scalar kernel.

    %1 = matmul(%x, f32[400,402])    →    %0 = project(pad(%x), …, u8[1206,13,32], …, bits=8)
                                          %1 = %0[..., :402] + %0[..., 402:804] + %0[..., 804:]
    """
    everything = [op for graph in module.entries.values() for op in graph.all_ops]
    is_packed = any(op.prim in ops.MATRIX_READERS and op.attrs["bits"] for op in everything)
    if not is_packed and not any(op.prim is ops.project_by_expert for op in everything):
        return module

    def rewrite(op: Value, new: Mapping[Value, Value]) -> Value | None:
        is_wanted = (is_packed or op.prim is ops.project_by_expert) and _has_float_weights(op)
        return _on_vectors(op, *(new[x] for x in op.operands)) if is_wanted else None

    def transform(graph: Graph) -> Graph:
        return rewrite_graph(graph, rewrite)

    return module.map(lambda graph: in_every_region(transform, graph))
