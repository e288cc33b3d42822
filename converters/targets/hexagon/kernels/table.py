"""Every tuned kernel. An op goes to the first that matches it, and to the generic loops if that one declines."""

from collections.abc import Callable

from converters.ir import Value, ops
from converters.ir.types import F32, I8
from converters.targets.hexagon.kernels import elementwise, plain, windows
from converters.targets.hexagon.kernels.record import KernelRecord


def _quantized(*kinds: ops.QuantizedKind) -> Callable[[Value], bool]:
    def matches(op: Value) -> bool:
        if op.prim is not ops.quantized or op.attrs["kind"] not in kinds:
            return False
        return all(grid.dtype == I8 for grid in (*op.attrs["inputs"], op.attrs["output"]))

    return matches


def _is_grouped_convolution(op: Value) -> bool:
    return _quantized("conv")(op) and ops.core_attributes(op)["groups"] > 1


def _is_max_pool(op: Value) -> bool:
    return op.prim is ops.pool and op.dtype == I8 and op.attrs["kind"] == "max"


def _is_float_product(op: Value) -> bool:
    return op.prim is ops.matmul and op.dtype == F32


_CONV = ("in", "weights", "biases", "shifts", "multipliers", "weight_offsets", "zeros", "out", "scratch")
_DEPTHWISE = ("in", "weights", "biases", "shifts", "multipliers", "divisors", "out", "scratch")
_BINARY = ("a", "a_end", "b", "b_end", "out")
_LOOKUP = ("in", "in_end", "table", "out")
_QUANTIZE = ("in", "scale", "zero_point", "out")

KERNELS = [
    KernelRecord("depthwise.h", "depthwise", _DEPTHWISE, _is_grouped_convolution, windows.depthwise_convolution),
    KernelRecord("depthwise.h", "depthwise", _DEPTHWISE, _quantized("average_pool", "mean"), windows.average_pool),
    KernelRecord("conv.h", "conv", _CONV, _quantized("conv"), windows.convolution),
    KernelRecord("conv.h", "conv", _CONV, _quantized("matmul"), windows.matrix_product),
    KernelRecord("conv.h", "conv", _CONV, ops.is_product_of_bytes, windows.integer_product),
    KernelRecord("max_pool.h", "max_pool", ("in", "out", "scratch"), _is_max_pool, windows.max_pool),
    KernelRecord(
        "elementwise.h", "binary", _BINARY, _quantized("add", "subtract"), elementwise.sum_of_two, any_sign=True
    ),
    KernelRecord("elementwise.h", "binary", _BINARY, _quantized("multiply"), elementwise.product, any_sign=True),
    KernelRecord("elementwise.h", "lookup", _LOOKUP, _quantized("unary"), elementwise.lookup, any_sign=True),
    KernelRecord("quantize.h", "quantize", _QUANTIZE, plain.quantizes_to_bytes, plain.quantize, any_sign=True),
    KernelRecord("interleave.h", "interleave", ("in", "out"), plain.moves_planes_last, plain.interleave),
    KernelRecord(
        "float_matmul.h", "float_matmul", ("a", "b", "out"), _is_float_product, plain.float_product, is_for_floats=True
    ),
]
