"""Chooses a kernel for each quantized op, and leaves the rest to the generic loops."""

from collections.abc import Callable, Mapping

from converters.diagnostics import Code, warning
from converters.ir import Graph, Value, ops
from converters.ir.rewrite import rewrite_graph
from converters.ir.types import I8, U8, is_float
from converters.loops.fusion import work_of
from converters.loops.routines import call
from converters.passes.quantization.routes import EDGE_OPERATORS
from converters.report import Report
from converters.targets.hexagon import elementwise_kernels, window_kernels

_KERNELS: dict[ops.QuantizedKind, Callable[[Value], Value]] = {
    "add": elementwise_kernels.sum_of_two,
    "average_pool": window_kernels.average_pool,
    "conv": window_kernels.convolution,
    "matmul": window_kernels.matrix_product,
    "mean": window_kernels.average_pool,
    "multiply": elementwise_kernels.product,
    "subtract": elementwise_kernels.sum_of_two,
    "unary": elementwise_kernels.lookup,
}


def kernel_for(op: Value) -> tuple[str, Value] | None:
    if op.prim is ops.quantized:
        is_bytes = all(grid.dtype == I8 for grid in (*op.attrs["inputs"], op.attrs["output"]))
        kernel = _KERNELS.get(op.attrs["kind"]) if is_bytes else None
    elif ops.is_product_of_bytes(op):
        kernel = window_kernels.integer_product
    else:
        kernel = (
            window_kernels.max_pool if op.prim is ops.pool and op.dtype == I8 and op.attrs["kind"] == "max" else None
        )
    called = kernel(op) if kernel else None
    return (called.attrs["routine"].name, called) if called is not None and called.prim is call else None


def absorb_sign_flips(graph: Graph) -> Graph:
    """Elementwise kernels read and write uint8 themselves, which saves a scalar pass over each uint8 edge."""

    def takes_any_sign(op: Value) -> bool:
        return op.prim is call and op.attrs["routine"].any_sign

    def absorb(op: Value, new: Mapping[Value, Value]) -> Value | None:
        operands = [new[operand] for operand in op.operands]
        if takes_any_sign(op):
            return op.with_operands(*(x.operands[0] if x.prim is ops.flip_sign else x for x in operands))
        if op.prim is ops.flip_sign and takes_any_sign(operands[0]) and graph.has_one_use(op.operands[0]):
            return operands[0].with_operands(*operands[0].operands, dtype=U8)
        return None

    return rewrite_graph(graph, absorb)


def warn_about_float_work(graph: Graph, report: Report) -> Graph:
    inner = [op for op in graph.ops if any(origin.op not in EDGE_OPERATORS for origin in op.origins)]
    in_float = sum(work_of(op) for op in inner if op.prim is not call and any(is_float(x.dtype) for x in op.operands))
    if in_float:
        share = in_float / sum(map(work_of, graph.ops))
        message = f"{share:.1%} of the work is in float, which runs as scalar loops and not on HVX."
        hint = "For speed, use quantize=int8 with calibration samples, or backend=qnn."
        report.diagnostics.append(warning(Code.SCALAR_FLOAT, message, hint))
    return graph
