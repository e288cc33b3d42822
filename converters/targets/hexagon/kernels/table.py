"""The table of tuned kernels. An op goes to the first that matches it, and to the generic loops if that declines."""

from collections.abc import Callable
from functools import cache, partial

from converters.ir import AnyPrimitive, Value, ops
from converters.ir.types import F32, I8
from converters.passes.quantized_lowering.layers import is_depthwise, layer
from converters.targets.hexagon.kernels import (
    caches,
    convolution,
    depthwise,
    elementwise,
    heads,
    norms,
    plain,
    projection,
)
from converters.targets.hexagon.kernels.record import KernelRecord


def _quantized(*kinds: ops.QuantizedKind) -> Callable[[Value], bool]:
    def matches(op: Value) -> bool:
        if op.prim is not ops.quantized or op.attrs["kind"] not in kinds:
            return False
        return all(grid.dtype == I8 for grid in (*op.attrs["inputs"], op.attrs["output"]))

    return matches


def _on_bytes(prim: AnyPrimitive) -> Callable[[Value], bool]:
    return lambda op: op.prim is prim and op.dtype == op.operands[0].dtype == I8


def _is_layer(op: Value) -> bool:
    return op.prim is layer


def _is_norm(op: Value) -> bool:
    return op.prim is ops.quantized and op.attrs["kind"] in ("layer_norm", "rms_norm")


def _is_max_pool(op: Value) -> bool:
    return op.prim is ops.pool and op.dtype == I8 and op.attrs["kind"] == "max"


def _is_float_product(op: Value) -> bool:
    return op.prim is ops.matmul and op.dtype == F32


_CONV = ("in", "weights", "biases", "multipliers", "downs", "weight_offsets", "zeros", "places", "out", "scratch")
_DEPTHWISE = ("in", "weights", "biases", "multipliers", "downs", "divisors", "zeros", "out", "scratch")
_BINARY = ("a", "a_end", "b", "b_end", "out")
_LOOKUP = ("in", "in_end", "table", "out")
_NORM = ("in", "factors", "offsets", "numbers", "out", "scratch")
_QUANTIZE = ("in", "scale", "zero_point", "out")

KERNELS = [
    KernelRecord("depthwise.h", "depthwise", _DEPTHWISE, is_depthwise, depthwise.depthwise_convolution),
    KernelRecord("depthwise.h", "depthwise", _DEPTHWISE, _quantized("average_pool", "mean"), depthwise.average_pool),
    KernelRecord(
        "depthwise.h", "depthwise", _DEPTHWISE, _on_bytes(ops.integer_average_pool), depthwise.integer_average_pool
    ),
    KernelRecord("conv.h", "conv", _CONV, _is_layer, convolution.convolution),
    KernelRecord("max_pool.h", "max_pool", ("in", "out", "scratch"), _is_max_pool, depthwise.max_pool),
    KernelRecord(
        "elementwise.h", "binary", _BINARY, _quantized("add", "subtract"), elementwise.sum_of_two, any_sign=True
    ),
    KernelRecord("elementwise.h", "binary", _BINARY, _quantized("multiply"), elementwise.product, any_sign=True),
    KernelRecord("elementwise.h", "lookup", _LOOKUP, _quantized("unary"), elementwise.lookup, any_sign=True),
    KernelRecord("elementwise.h", "lookup", _LOOKUP, _on_bytes(ops.table), elementwise.lookup, any_sign=True),
    KernelRecord("quantize.h", "quantize", _QUANTIZE, plain.quantizes_by_one_scale, plain.quantize, any_sign=True),
    KernelRecord("norm.h", "norm", _NORM, _is_norm, norms.normalization),
    KernelRecord("float_matmul.h", "float_matmul", ("a", "b", "out"), _is_float_product, plain.float_product),
]

# It takes several quantized ops at once.
HEADS = KernelRecord(
    "heads.h",
    "head",
    ("queries", "keys", "values", *heads.ADDED, "numbers", "out", "scratch"),
    lambda _: True,
    heads.attention,
)
# Selected last, since decompositions and weight packing add transposes too.
TRANSPOSE = KernelRecord("transpose.h", "transpose", ("in", "out", "scratch"), plain.transposes, plain.transposition)


def _is_projection(in_blocks: bool) -> Callable[[Value], bool]:
    return lambda op: op.prim is ops.project and (op.attrs["bits"] is not None) == in_blocks


def _is(prim: AnyPrimitive) -> Callable[[Value], bool]:
    return lambda op: op.prim is prim


def language_kernels() -> list[KernelRecord]:
    """Returns the language-model kernels for one conversion, in which all ops that read a matrix share its tiles."""
    tiler, tiles = cache(projection.tiles_of), ("weights", "mantissas", "zeros", "powers")
    return [
        KernelRecord(
            "projection.h",
            "projection",
            ("in", "used", "gain", *tiles, "out", "scratch"),
            _is_projection(in_blocks=True),
            partial(projection.projection, tiler=tiler),
        ),
        KernelRecord(
            "projection.h",
            "expert_projection",
            ("in", "used", "chosen", *tiles, "out", "scratch"),
            lambda op: op.prim is ops.project_by_expert and op.attrs["bits"] is not None,
            partial(projection.expert_projection, tiler=tiler),
        ),
        KernelRecord(
            "projection.h",
            "block_rows",
            ("indices", *tiles, "out"),
            _is(ops.block_rows),
            partial(projection.embedding, tiler=tiler),
        ),
        KernelRecord(
            "float_projection.h",
            "float_projection",
            ("in", "used", "weights", "out"),
            _is_projection(in_blocks=False),
            projection.float_projection,
        ),
        KernelRecord(
            "cache.h",
            "write_cache",
            ("keys", "values", "position", "count", "out"),
            _is(ops.write_cache),
            caches.write_cache,
        ),
        KernelRecord(
            "cache.h",
            "attention",
            ("queries", "cache", "position", "count", "bias", "sinks", "out", "scratch"),
            _is(ops.cached_attention),
            caches.attention,
        ),
    ]
