"""A formula is a small graph that is computed anew for each element of its result, so none of its values is stored."""

from collections.abc import Mapping
from dataclasses import dataclass

from converters.ir import Graph, TensorType, Value
from converters.ir.builder import primitive
from converters.ir.rewrite import inline
from converters.loops.buffers import Buffer
from converters.loops.elements import ELEMENT_RULES, Reader
from converters.loops.expressions import Expression
from converters.loops.index import Position
from converters.loops.nest import Nest


@primitive()
def formula(*operands: Value, body: Graph) -> TensorType:
    """Every op of `body` must have an element rule."""
    return next(iter(body.outputs.values())).type


formula.decomposition(lambda *operands, body: inline(body, operands)[0])


@dataclass(frozen=True)
class _BodyReader:
    outer: Reader
    op: Value

    @property
    def nest(self) -> Nest:
        return self.outer.nest

    @property
    def buffers(self) -> Mapping[Value, Buffer]:
        return self.outer.buffers

    def read(self, value: Value, position: Position) -> Expression:
        if not value.operands:
            arguments = dict(zip(self.op.attrs["body"].inputs.values(), self.op.operands, strict=True))
            return self.outer.read(arguments.get(value, value), position)
        if (key := (self.op, value, tuple(position))) not in self.nest.known:
            self.nest.known[key] = ELEMENT_RULES[value.prim](self, value, position, **value.attrs)
        return self.nest.known[key]


@ELEMENT_RULES.register(formula)
def _formula(reader: Reader, op: Value, position: Position, body: Graph) -> Expression:
    return _BodyReader(reader, op).read(next(iter(body.outputs.values())), position)
