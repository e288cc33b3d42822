"""Keeps block-quantized weights in 4 or 8 bits. The HTP widens them to float16 in its own memory, piece by piece."""

from collections.abc import Mapping

import numpy as np

from converters.ir import Graph, TensorType, Value, constant, ops
from converters.ir.builder import uniform_value
from converters.ir.rewrite import rewrite_graph
from converters.ir.types import F32
from converters.passes.blocks import has_blocks
from converters.targets.onnx.native_node import native_node


def _product(x: Value, matrix: list[Value], bits: int) -> Value | None:
    """Returns a MatMulNBits, or None if the provider takes no such blocks."""
    packed, scales, zeros = matrix
    (outputs, depth), blocks = ops.matrix_shape(matrix, bits), scales.static_shape[1]
    operands = [packed, constant(np.ascontiguousarray(scales.array, F32)) if scales.is_constant else scales]
    if not all(part.is_constant for part in matrix) or (depth // blocks).bit_count() != 1:
        return None
    if uniform_value(zeros) != 2 ** (bits - 1):
        if bits == 4 and blocks % 2:  # The provider does not expect the padding of such zero points.
            return None
        operands.append(constant(np.ascontiguousarray(ops.pack_fields(zeros.array, bits))))
    rows = x.astype(F32).reshape((1, -1, depth))
    sizes = {"K": depth, "N": outputs, "bits": bits, "block_size": depth // blocks}
    type = TensorType(F32, (*rows.shape[:2], outputs))
    product = native_node("MatMulNBits", type, rows, *operands, domain="com.microsoft", **sizes)
    return product.reshape((*x.shape[:-1], outputs)).astype(x.dtype)


def keep_weights_packed(graph: Graph) -> Graph:
    """Turns products with packed weights into MatMulNBits, and the tables of packed embeddings into floats.

    The HTP has no lookup in blocks, and no product with a chosen matrix, so a mixture computes all its experts.
    """

    def keep(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim not in ops.MATRIX_READERS or (bits := op.attrs["bits"]) is None:
            return None
        x, matrix = new[op.operands[0]], [new[part] for part in ops.matrix_of(op)]
        if op.prim is ops.block_rows:
            if not all(part.is_constant for part in matrix):
                return None
            return ops.gather(constant(ops.real_matrix([part.array for part in matrix], bits)), x, axis=0).astype(
                op.dtype
            )
        if op.attrs.get("epsilon") is not None or (product := _product(x, matrix, bits)) is None:
            return None
        return (
            product if op.prim is ops.project else ops.chosen_results(product, new[op.operands[2]], op.attrs["experts"])
        )

    return rewrite_graph(graph, keep) if has_blocks(graph) else graph
