"""Walks StableHLO with quantized types. A quantized value is held dequantized, as in an ONNX QDQ model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from converters.diagnostics import Code, NodeError
from converters.formats.mlir.syntax import Function, Operation, Type
from converters.importers.mlir.walker import Region, Walker
from converters.importers.stablehlo.ops import stablehlo_op
from converters.importers.stablehlo.sizes import SizeArithmetic
from converters.ir import DType, Value, constant, ops
from converters.ir.types import F64, highest, lowest

# The results of these ops need no rounding.
_PASS_ON = {
    *("broadcast_in_dim", "concatenate", "dynamic_slice", "gather", "reshape", "reverse", "slice", "transpose"),
    *("dynamic_broadcast_in_dim", "dynamic_gather", "dynamic_reshape", "real_dynamic_slice"),
    *("call", "case", "composite", "constant", "if", "optimization_barrier", "while"),
}


def _grid(type: Type, rank: int) -> tuple[Value, Value]:
    quantized = type.quantized
    assert quantized
    if not (np.isfinite(quantized.scales) & (quantized.scales > 0)).all():
        raise NodeError("a scale is not positive and finite", "Quantize the model again.", Code.INVALID_SCALE)
    shape = [-1 if axis == quantized.axis else 1 for axis in range(rank)]
    zeros = quantized.zeros if len(set(quantized.zeros)) > 1 else quantized.zeros[:1]
    return constant(quantized.scales.reshape(shape), quantized.expressed), constant(zeros.reshape(shape), type.dtype)


def _real(stored: Value, type: Type) -> Value:
    return ops.dequantize(stored, *_grid(type, stored.rank)) if type.quantized else stored


def _stored(real: Value, type: Type) -> Value:
    if not (quantized := type.quantized):
        return real
    scale, zero = _grid(type, real.rank)
    if real.prim is ops.dequantize and real.operands[1:] == (scale, zero):
        return real.operands[0]
    if zero.dtype.itemsize > 2:
        whole = ops.convert(real.astype(F64) / scale.astype(F64) + zero.astype(F64), dtype=zero.dtype, nearest=True)
    else:
        whole = ops.quantize(real.astype(scale.dtype), scale, zero)
    return ops.clip(whole, *(quantized.bounds or (lowest(zero.dtype), highest(zero.dtype))))


class StablehloWalker(Walker):
    def __init__(self, functions: Mapping[str, Function]) -> None:
        super().__init__(functions, stablehlo_op)
        self._sizes = SizeArithmetic()
        self._declared: dict[Operation, Type] = {}  # The stated type of each bitcast's operand.
        for function in functions.values():
            types = dict(function.body.arguments)
            for operation in function.body.walk():
                if operation.name == "stablehlo.bitcast_convert":
                    self._declared[operation] = types[operation.operands[0]]
                types |= operation.results
                for region in operation.regions:
                    types |= region.arguments

    def dtype_of(self, type: Type) -> DType:
        stored = super().dtype_of(type)
        return quantized.expressed if (quantized := type.quantized) else stored

    def run_entry(self, function: Function, arguments: Sequence[Value]) -> list[Any]:
        body = function.body
        results = super().run_entry(function, list(map(_real, arguments, body.arguments.values())))
        types = body.arguments | {name: type for op in body.operations for name, type in op.results.items()}
        pairs = zip(results, body.operations[-1].operands, strict=True)
        return [_stored(x, types[name]) if isinstance(x, Value) else x for x, name in pairs]

    def apply(self, operation: Operation, operands: Sequence[Any], regions: Sequence[Region]) -> list[Any]:
        name, types = operation.name.partition(".")[2], list(operation.results.values())
        if (formula := self._sizes.fold(name, operands)) is not None:
            return [formula]
        source = self._declared.get(operation)
        if source and (source.quantized or types[0].quantized) and isinstance(operands[0], Value):
            return [_real(ops.bitcast(_stored(operands[0], source), dtype=super().dtype_of(types[0])), types[0])]
        results = super().apply(operation, operands, regions)
        if name == "constant" and types[0].quantized:
            return [_real(ops.bitcast(results[0], dtype=super().dtype_of(types[0])), types[0])]
        # 32-bit accumulators are exact, so they stay unrounded, and the layer is fused with what quantizes them next.
        return [
            _real(_stored(x, type), type) if name not in _PASS_ON and type.quantized and _is_narrow(type) else x
            for x, type in zip(results, types, strict=False)
        ]


def _is_narrow(type: Type) -> bool:
    return type.dtype is not None and type.dtype.itemsize <= 2
