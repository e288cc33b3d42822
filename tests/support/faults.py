"""Plants faults in the converter, to see that verification finds them."""

from converters.ir.rewrite import rewrite_graph
from converters.passes import Pass
from converters.targets import compiler


def with_faulty_pass(monkeypatch, fault, after="SIMPLIFY"):
    """`fault` is a rewrite of one op. It runs as the pass "fault", at the end of one of the shared lists."""
    faulty = Pass("fault", lambda module, _: module.map(lambda graph: rewrite_graph(graph, fault)))
    monkeypatch.setattr(compiler, after, [*getattr(compiler, after), faulty])
