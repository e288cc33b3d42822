"""Computes the layers of a dynamically quantized model in float.

The HTP's integer layers need their scales in advance. Float16 is finer than the 8 bits that such a model measures
for itself, so its activations are simply not rounded.
"""

from collections.abc import Mapping

from converters.ir import Graph, Value, constant, ops
from converters.ir.builder import uniform_value
from converters.ir.rewrite import absorb, rewrite_graph
from converters.ir.types import F32

_LAYOUT = (ops.reshape, ops.transpose)


def _below_layout(x: Value) -> tuple[Value, list[Value]]:
    """Returns what a chain of reshapes and transposes starts from, and the chain in order."""
    chain: list[Value] = []
    while x.prim in _LAYOUT:
        x, chain = x.operands[0], [x, *chain]
    return x, chain


def _through(chain: list[Value], x: Value) -> Value:
    for op in chain:
        x = op.with_operands(x)
    return x


def _split_constant(x: Value) -> tuple[Value, Value]:
    """Splits a product into its computed factor and its constant one, which is a vector."""
    x, _ = _below_layout(x)
    for computed, numbers in (x.operands, x.operands[::-1]) if x.prim is ops.multiply else ():
        if numbers.is_constant:
            return _below_layout(computed)[0], numbers.reshape((-1,))
    return x, constant([1], x.dtype)


def _measure_behind(scale: Value) -> Value:
    """Returns the value of which a scale, or its inverse, is a multiple."""
    while scale.prim in (*_LAYOUT, ops.divide, ops.reciprocal):
        if len(computed := [x for x in scale.operands if not x.is_constant]) != 1:
            break
        scale = computed[0]
    return scale


def _before_rounding(stored: Value, scale: Value) -> Value | None:
    """Returns the floats that were quantized with this scale: as ONNX's operator does it, or as LiteRT does."""
    if stored.prim is not ops.quantize:
        return None
    x, own, _ = stored.operands
    if uniform_value(own) == 1:
        terms = x.operands if x.prim is ops.add else [x]
        products = [term.operands for term in terms if term.prim is ops.multiply and term.shape == x.shape]
        x, own = products[0] if products else (x, own)
    return x if x.shape == stored.shape and _measure_behind(own) is _measure_behind(scale) else None


def _product_in(sums: Value) -> tuple[Value, list[Value], Value]:
    """Looks through the terms for zero points. Returns the product, the layout after it, and the weights' zeros."""
    sums, layout = _below_layout(sums)
    zeros = constant([0], F32)
    while sums.prim is ops.subtract:
        computed, numbers = _split_constant(sums.operands[1])
        if computed.prim is not ops.convert:  # That term would be for the input's zero point.
            zeros = numbers.astype(F32)
        sums, earlier = _below_layout(sums.operands[0])
        layout = [*earlier, *layout]
    return sums, layout, zeros


def _in_float(scaled: Value, factor: Value, new: Mapping[Value, Value]) -> Value | None:
    (scaled, layout), (scale, weight_scales) = _below_layout(scaled), _split_constant(factor)
    floats, more_scales = _split_constant(scaled)
    if floats.prim is not ops.convert or floats.shape != scaled.shape:
        return None
    product, before, zeros = _product_in(floats.operands[0])
    if not ops.is_integer_product(product) or not all(x.is_constant for x in product.operands[1:]):
        return None
    (stored, moves), (weights, *bias) = _below_layout(product.operands[0]), product.operands[1:]
    by_channel = [zeros, weight_scales, more_scales]
    if (x := _before_rounding(stored, scale)) is None or any(one.array.any() for one in bias):
        return None
    if any(one.size not in (1, product.shape[-1]) for one in by_channel):
        return None
    shifts, *scales = (one.array.reshape(-1, *[1] * (weights.rank - 1) * bool(bias)) for one in by_channel)
    real = constant((weights.array.astype(F32) - product.attrs["zeros"][1] - shifts) * scales[0] * scales[1], F32)
    absorb(product)
    layer = product.with_operands(_through(moves, new[x]), real, *(one.astype(F32) for one in bias), zeros=(0, 0))
    return _through([*before, *layout], layer)


def drop_dynamic_quantization(graph: Graph) -> Graph:
    """Multiplies the unrounded activations by the dequantized weights.

    f32(matmul(quantize(%x, %scale, %zero), w) − %zero × Σw) × (%scale × s)    →    matmul(%x, w × s)
    """

    def drop(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim is not ops.multiply or op.dtype != F32 or any(x.is_constant for x in op.operands):
            return None
        layers = (_in_float(a, b, new) for a, b in (op.operands, op.operands[::-1]) if a.shape == op.shape)
        return next((layer for layer in layers if layer is not None), None)

    return rewrite_graph(graph, drop)
