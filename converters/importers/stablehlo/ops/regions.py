"""Recognises regions that compute on scalars, and applies them to whole tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from converters.diagnostics import NodeError
from converters.importers.mlir.walker import Region
from converters.importers.stablehlo.ops import elementwise
from converters.ir import DType, TensorType, Trait, Value, ops, parameter
from converters.ir.builder import credited_to
from converters.ir.graph import in_order
from converters.ir.rewrite import rebuilt, substituted

_COMBINERS: dict[ops.ReduceKind, Callable[[Value, Value], Value]] = {
    "max": elementwise.maximum,
    "min": elementwise.minimum,
    "sum": elementwise.add,
    "product": elementwise.multiply,
}


def _without_branches(arguments: Sequence[Value], results: Sequence[Value]) -> list[Value]:
    """Replaces conditionals with selects of both branches, since each element of a tensor takes its own branch."""
    new = {x: x for x in arguments}
    for op in in_order(results):
        if op not in new and any(x in new for x in op.operands):
            operands = [new.get(x, x) for x in op.operands]
            with credited_to(op):
                new[op] = ops.both_branches(*operands, **op.attrs) if op.prim is ops.if_ else rebuilt(op, operands)
    return [new.get(x, x) for x in results]


@dataclass(frozen=True)
class ScalarFunction:
    """A region on scalars.

    Equal ops are shared, so a formula is recognised by building it and getting the same value.
    """

    arguments: list[Value]
    results: list[Value]

    @classmethod
    def of(cls, region: Region, dtypes: Sequence[DType]) -> "ScalarFunction":
        arguments = [parameter(TensorType(dtype, ())) for dtype in dtypes]
        return cls(arguments, _without_branches(arguments, region(arguments)))

    @property
    def kind(self) -> ops.ReduceKind | None:
        if len(self.arguments) != 2:
            return None
        a, b = self.arguments
        return next((kind for kind, f in _COMBINERS.items() if self.results in ([f(a, b)], [f(b, a)])), None)

    def __call__(self, *tensors: Value) -> list[Value]:
        varying = set(self.arguments)
        for op in in_order(self.results):
            if not varying.isdisjoint(op.operands):
                varying.add(op)
                if Trait.ELEMENTWISE not in op.prim.traits:
                    raise NodeError(f"its region has a {op.prim}, and only elementwise ops are supported there")
        results = substituted(self.results, dict(zip(self.arguments, tensors, strict=True)))
        return [ops.broadcast_to(x, max((tensor.shape for tensor in tensors), key=len)) for x in results]
