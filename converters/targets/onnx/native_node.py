"""Lets a graph hold an ONNX operator as it is."""

from collections.abc import Sequence
from typing import Any

from converters.ir import TensorType, Value
from converters.ir.builder import primitive


@primitive()
def onnx_node(*operands: Value, op_type: str, type: TensorType, attributes: Sequence[tuple[str, Any]]) -> TensorType:
    """Stands for an ONNX operator whose operands match no primitive's."""
    return type


onnx_node.worth_folding = lambda *_, **__: False


def native_node(op_type: str, type: TensorType, *operands: Value, **attributes: Any) -> Value:
    return onnx_node(*operands, op_type=op_type, type=type, attributes=tuple(attributes.items()))
