"""Stores the quantized constants of QDQ groups as QNN needs them."""

import ml_dtypes
import numpy as np

from converters.ir import TensorType, Value
from converters.ir.builder import primitive
from converters.ir.types import I8
from converters.targets.onnx.nodes import Nodes
from converters.targets.onnx.operators import EMITTERS


@primitive()
def own_initializer(*, real: Value, as_int4: bool) -> TensorType:
    """A dequantized constant that shares its integers with no other, because QNN keeps one scale for each tensor."""
    return real.type


own_initializer.worth_folding = lambda **_: False


@EMITTERS.register(own_initializer)
def _emit(out: Nodes, op: Value) -> str:
    stored, scale, zero = (x.array for x in op.attrs["real"].operands)
    scale, zero = np.broadcast_arrays(scale, zero)
    dtype = np.dtype(ml_dtypes.int4) if op.attrs["as_int4"] else stored.dtype
    shape, axis = ((), {}) if scale.size == 1 else ((-1,), {"axis": int(np.argmax(scale.shape))})
    parts = out.constant(stored, dtype), out.constant(scale.reshape(shape)), out.constant(zero.reshape(shape), dtype)
    return out.add("DequantizeLinear", *parts, **axis)


def stored_weights(real: Value, may_pack: bool) -> Value:
    """Gives a dequantized constant its own initializer: int4 if it has symmetric per-channel scales and fits."""
    stored, scale, zero = (x.array for x in real.operands)
    is_symmetric = stored.dtype == I8 and scale.size > 1 and not zero.any()
    return own_initializer(real=real, as_int4=may_pack and is_symmetric and stored.min() >= -8 and stored.max() <= 7)
