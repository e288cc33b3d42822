"""Writes a graph with open dimensions.

Sizes are computed from the inputs' sizes, in ops that shape refinement folds.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from converters.engines.stablehlo.engine import BROKEN_CONSTRAINT
from converters.formats.mlir import writer as mlir
from converters.formats.mlir.writer import Ref, int_array
from converters.ir import Graph, Shape, TensorType, Value, ops
from converters.ir.builder import DIMENSIONS
from converters.ir.symbols import Atom, Constraint, Least, Size, is_symbolic, proved_at_least
from converters.ir.types import BOOL, I32, I64
from converters.targets.stablehlo.emitter import Emitter, gather_numbers

_SIZE = TensorType(I64, ())
_TAKE_THEIR_SHAPE = {"reshape", "iota", "broadcast_in_dim"}


class OpenShapeEmitter(Emitter):
    def __init__(self) -> None:
        super().__init__()
        self._known: dict[Any, Ref] = {}

    def build(self, graph: Graph) -> mlir.ModuleOp:
        """Builds the module. Assertions come first, so it starts again if emitting the ops added a constraint."""
        module = super().build(graph)
        return module if self._symbols.constraints == self._asserted else OpenShapeEmitter().build(graph)

    def begin(self, graph: Graph) -> None:
        stated = [
            (size, self._size_of(x, axis))
            for x in graph.inputs.values()
            for axis, size in enumerate(x.shape)
            if isinstance(size, Size)
        ]
        for size, actual in stated:
            if size.terms == {(size.names[0],): 1}:
                self._known.setdefault(size.names[0], actual)
        for size, actual in stated:
            if (expected := self.size(size)) is not actual:
                self._assert(actual, "EQ", expected, f"that all axes of size {size} are equal")
        self._symbols = stated[0][0].symbols
        self._asserted = self._symbols.constraints
        for one in self._asserted:
            self._check(one)

    def _size_of(self, x: Value, axis: int) -> Ref:
        narrow = self.op("get_dimension_size", [x], TensorType(I32, ()), dimension=f"{axis} : i64")
        return self.op("convert", [narrow], _SIZE)

    def _check(self, constraint: Constraint) -> None:
        self._assert(
            self.size(constraint.slack), "EQ" if constraint.is_equality else "GE", self.size(0), str(constraint)
        )

    def _assert(self, a: Ref, direction: str, b: Ref, text: str) -> None:
        """Emits a shape assertion in JAX's form, which consumers check while they refine shapes."""
        how = f"#stablehlo<comparison_direction {direction}>"
        holds = self.op("compare", [a, b], TensorType(BOOL, ()), comparison_direction=how)
        message = f"{BROKEN_CONSTRAINT} {text}.".replace("{", "(").replace("}", ")")  # Braces would be format fields.
        attributes = {"call_target_name": '"shape_assertion"', "error_message": mlir.string(message)}
        self.module.add_several("stablehlo.custom_call", [holds], [], (), has_side_effect="true", **attributes)

    def region(self, graph: Graph, captures: Sequence[Value] = ()) -> mlir.Region:
        outer, self._known = self._known, dict(self._known)
        region = super().region(graph, captures)
        self._known = outer
        return region

    def _atom(self, atom: Atom) -> Ref:
        if atom not in self._known and not isinstance(atom, str):
            name = "minimum" if isinstance(atom, Least) else "divide"
            self._known[atom] = self.op(name, [self.size(x) for x in atom.parts], _SIZE)
        return self._known[atom]

    def size(self, size: Any) -> Ref:
        def total(name: str, refs: list[Ref]) -> Ref:
            return reduce(lambda a, b: self.op(name, [a, b], _SIZE), refs)

        if size not in self._known and isinstance(size, Size):
            terms = []
            for term, coefficient in size.terms.items():
                factors = [self._atom(atom) for atom in term]
                if coefficient != 1 or not factors:
                    factors.append(self.size(coefficient))
                terms.append(factors)
            self._known[size] = total("add", [total("multiply", factors) for factors in terms])
        elif size not in self._known:
            self._known[size] = self.scalar(size, I64)
        return self._known[size]

    def sizes(self, sizes: Sequence[Any]) -> Ref:
        if (key := tuple(sizes)) not in self._known:
            type = TensorType(I64, (len(key),))
            if len(key) == 1:
                self._known[key] = self.op("reshape", [self.size(key[0])], type)
            else:
                self._known[key] = self.op("concatenate", [self.sizes([x]) for x in key], type, dimension="0 : i64")
        return self._known[key]

    def op(self, name: str, operands: Sequence[Value | Ref], type: TensorType | str, **attributes: Any) -> Ref:
        if name in _TAKE_THEIR_SHAPE and isinstance(type, TensorType) and type.shape:
            refs = [self.ref(x) if isinstance(x, Value) else x for x in operands]
            if is_symbolic(type.shape) or any("?" in x.type for x in refs):
                return super().op(f"dynamic_{name}", [*refs, self.sizes(type.shape)], type, **attributes)
        return super().op(name, operands, type, **attributes)

    def expanded(self, x: Value, shape: Shape) -> Ref:
        if x.shape == shape or not (is_symbolic(shape) or is_symbolic(x.shape)):
            return super().expanded(x, shape)
        grows = [axis for axis, size in enumerate(x.shape) if size == 1 != shape[axis]]
        return self.op(
            "broadcast_in_dim",
            [x],
            TensorType(x.dtype, shape),
            broadcast_dimensions=int_array(range(x.rank)),
            known_expanding_dimensions=int_array(grows),
            known_nonexpanding_dimensions=int_array([axis for axis in range(x.rank) if axis not in grows]),
        )

    def sliced(self, x: Value | Ref, type: TensorType, starts: Shape, limits: Shape, strides: Shape) -> Ref:
        if not is_symbolic((starts, limits, strides)):
            return super().sliced(x, type, starts, limits, strides)
        first, last, steps = map(self.sizes, (starts, limits, strides))
        if isinstance(x, Value) and not all(proved_at_least(size, 1) for size in type.shape):
            # An empty slice may have any bounds, but StableHLO needs them ordered and in range.
            lengths, zeros = self.sizes(x.shape), self.sizes([0] * x.rank)
            first = self.op("minimum", [self.op("maximum", [first, zeros], first.type), lengths], first.type)
            last = self.op("minimum", [self.op("maximum", [last, first], first.type), lengths], first.type)
        return self.op("real_dynamic_slice", [x, first, last, steps], type)

    def emit(self, op: Value) -> None:
        x = op.operands[0] if op.operands else op
        if op.prim is DIMENSIONS:
            listed = self.op("convert", [self.sizes(op.attrs["sizes"])], TensorType(op.dtype, (op.size,)))
            self.refs[op] = self.op("reshape", [listed], op.type)
        elif op.prim is ops.open_iota:
            self.refs[op] = self.op("iota", [], op.type, iota_dimension="0 : i64")
        elif op.prim is ops.broadcast:
            self.refs[op] = self.expanded(x, op.shape)
        elif op.prim is ops.pad and is_symbolic(op.attrs["pads"]):
            amounts = map(self.sizes, (*zip(*op.attrs["pads"], strict=True), [0] * op.rank))
            self.refs[op] = self.op("dynamic_pad", [x, self.scalar(op.attrs["value"], op.dtype), *amounts], op.type)
        elif op.prim is ops.gather and is_symbolic(window := ops.replaced(x.shape, op.attrs["axis"], 1)):
            operands: list[Value | Ref] = [*op.operands, self.sizes(window)]
            self.refs[op] = self.op("dynamic_gather", operands, op.type, dimension_numbers=gather_numbers(op))
        else:
            super().emit(op)
