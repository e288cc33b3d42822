"""Plants faults in the converter, to see that verification finds them."""

import numpy as np

from converters.ir import ops
from converters.ir.rewrite import rewrite_graph
from converters.passes import Pass
from converters.targets import compiler


def with_faulty_pass(monkeypatch, fault, after="SIMPLIFY"):
    """`fault` is a rewrite of one op. It runs as the pass "fault", at the end of one of the shared lists."""
    faulty = Pass("fault", lambda module, _: module.map(lambda graph: rewrite_graph(graph, fault)))
    monkeypatch.setattr(compiler, after, [*getattr(compiler, after), faulty])


def with_wrong_zero_point(monkeypatch, node, steps):
    """Raises the zero point of the result of one quantized node."""

    def fault(op, new):
        if op.prim is not ops.quantized or node not in [origin.node for origin in op.origins]:
            return None
        grid = op.attrs["output"]
        moved = ops.Quantization(grid.scale, grid.zero + np.int8(steps), grid.low, grid.high)
        return op.with_operands(*(new[x] for x in op.operands), output=moved)

    with_faulty_pass(monkeypatch, fault, after="FUSE_QUANTIZED")
