"""Decides whether a source file that we could not rewrite may go to Qualcomm's compiler unchanged."""

from collections.abc import Sequence

import onnx

from converters.ir import Graph, Value, ops
from converters.ir.ops import Quantization
from converters.manifest import TensorInfo
from converters.passes.overflow_guards import at_risk_of_overflow
from converters.targets.qnn.range_guards import needs_guards


def _has_tensor_with_two_scales(graph: Graph) -> bool:
    """QNN keeps one scale and zero point for each tensor, and silently uses them for every reader."""
    first: dict[Value, Quantization] = {}
    for op in graph.ops:
        if grid := Quantization.of(op):
            stored = op if op.prim is ops.quantize else op.operands[0]
            if not first.setdefault(stored, grid).same_grid(grid):
                return True
    return False


def is_safe_as_written(imported: Graph) -> bool:
    """False if the model needs a guard that only our rewrites add, since no sample need show what that prevents."""
    is_at_risk = needs_guards(imported) or at_risk_of_overflow(imported, wraps=False)
    return not (is_at_risk or _has_tensor_with_two_scales(imported))


def bound_dimensions(model: onnx.ModelProto, inputs: Sequence[TensorInfo]) -> dict[str, int]:
    """Returns the size that the job gives each named dimension of the file's inputs."""
    declared = {x.name: x.type.tensor_type.shape.dim for x in model.graph.input}
    pairs = (pair for one in inputs for pair in zip(declared[one.name], one.shape, strict=False))
    return {dim.dim_param: size for dim, size in pairs if dim.dim_param and isinstance(size, int)}
