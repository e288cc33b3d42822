"""Walks a parsed module: calls each op's importer, and inlines calls."""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from converters.diagnostics import Code, ConversionError, Diagnostic, NodeError, error
from converters.formats.mlir.syntax import Block, Function, Operation, Type, Unreadable
from converters.importers.context import REFUSALS, ImportContext, NodeImport, require_known
from converters.importers.mlir.interface import unsupported_type
from converters.importers.registry import Registry
from converters.ir import Array, DType, Graph, Origin, TensorType, Value, constant, ops, parameter
from converters.ir.builder import building
from converters.ir.symbols import guard_equal, guard_same_shape
from converters.ir.types import require

Region = Callable[[Sequence[Value]], list[Value]]

_INVALID_HINT = "Check the dimensions that you bound, and that the module is valid."


@dataclass(frozen=True)
class MlirNode:
    walker: "Walker"
    operation: Operation
    regions: Sequence[Region]

    @property
    def type(self) -> Type:
        require(self.operation.results, "it has no result")
        return next(iter(self.operation.results.values()))

    @property
    def dtype(self) -> DType:
        return self.walker.dtype_of(self.type)

    @property
    def shape(self) -> tuple[int, ...]:
        if self.type.shape is None:
            raise NodeError("its type leaves its shape open", "Bind every dimension.", Code.UNBOUND_DIMENSION)
        return self.type.shape

    def loop(self, first: Sequence[Value]) -> list[Value]:
        """Builds a loop from the op's two regions, the condition and the body."""
        require(len(self.regions) == 2, "it needs a condition and a body")
        condition, body = self.regions

        def goes_on(state: Sequence[Value]) -> Value:
            results = condition(state)
            require(len(results) == 1, "its condition does not give one value")
            return results[0].reshape(())

        def following(state: Sequence[Value]) -> list[Value]:
            results = body(state)
            return list(map(_shaped_like, results, first)) if len(results) == len(first) else results

        return ops.while_loop(first, goes_on, following)

    def conditional(self, condition: Value, arguments: Sequence[Value] = ()) -> list[Value]:
        """Builds a conditional from the op's two regions, the true branch and the false one."""
        require(len(self.regions) == 2, "it needs two branches")
        then, otherwise = (partial(region, arguments) for region in self.regions)
        return ops.conditional(condition.reshape(()), then, otherwise)


def _shaped_like(x: Value, other: Value) -> Value:
    """Gives `x` the shape of `other` if a constraint makes them equal, since a loop's state must keep its type."""
    return ops.reshape(x, shape=other.shape) if guard_same_shape(x.shape, other.shape) else x


class Walker:
    def __init__(self, functions: Mapping[str, Function], importers: Registry) -> None:
        self.functions, self.importers = functions, importers
        self.types: dict[Operation, list[TensorType]] = {}  # The result types, as computed.
        self.entry_values: dict[str, Value] = {}  # The imported values of the entry function's unquantized tensors.
        self._context = ImportContext(_INVALID_HINT, nesting_code=Code.INVALID_MODEL)

    def graph(
        self, function: Function, types: Mapping[str, TensorType], names: Sequence[str], fixed: Mapping[str, Array]
    ) -> tuple[Graph | None, list[Diagnostic]]:
        """Imports a function. `types` has all its arguments, and those in `fixed` become constants."""
        inputs = {name: parameter(type) for name, type in types.items() if name not in fixed}
        found = self._context.found
        with building():
            try:
                results = self.run_entry(function, [constant(fixed[x]) if x in fixed else inputs[x] for x in types])
            except REFUSALS as failure:
                message = f"The function {function.name} is malformed: {failure}."
                raise ConversionError(*found, error(Code.INVALID_MODEL, message)) from None
        if not found and not all(isinstance(x, Value) for x in results):
            raise ConversionError(error(Code.UNSUPPORTED_TYPE, "An output is not a tensor.", "Return plain tensors."))
        if not found and not names:
            raise ConversionError(error(Code.INVALID_MODEL, f"The function {function.name} returns nothing."))
        return self._context.graph(inputs, dict(zip(names, results, strict=True))), found

    def run_entry(self, function: Function, arguments: Sequence[Value]) -> list[Any]:
        body, slots = function.body, dict[str, Any]()
        results = self.block(body, ChainMap(slots), arguments)
        types = body.arguments | {name: type for op in body.operations for name, type in op.results.items()}
        self.entry_values = {name: x for name, x in slots.items() if isinstance(x, Value) and not types[name].quantized}
        return results

    def call(self, name: object, arguments: Sequence[Any]) -> list[Any]:
        require(isinstance(name, str) and name in self.functions, f"there is no function {name}")
        with self._context.nested():
            return self.block(self.functions[str(name)].body, ChainMap(), arguments)

    def block(self, block: Block, slots: ChainMap[str, Any], arguments: Sequence[Any]) -> list[Any]:
        """Imports a block, and adds its values to `slots`."""
        fits = len(arguments) == len(block.arguments) or not block.arguments
        require(fits, "a region gets the wrong number of values")
        require(block.operations and block.operations[-1].name.endswith((".return", ".yield")), "a block has no return")
        slots.update(zip(block.arguments, arguments, strict=False))
        for operation in block.operations[:-1]:
            origin = Origin(operation.location or "?", operation.name, self.importers.role_of(operation.name))
            operands = [slots.get(name) for name in operation.operands]
            build, types = partial(self._results, operation, slots), partial(_stated_types, operation)
            results = self._context.import_node(NodeImport(origin, operands, build, types))
            slots.update(zip(operation.results, results, strict=True))
        return [_slot(slots, name) for name in block.operations[-1].operands]

    def dtype_of(self, type: Type) -> DType:
        if type.dtype is None:
            raise unsupported_type(type)
        return type.dtype

    def _results(self, operation: Operation, slots: ChainMap[str, Any]) -> list[Any]:
        operands = [_slot(slots, name) for name in operation.operands]
        results = self.apply(operation, operands, [partial(self._region, x, slots) for x in operation.regions])
        require(len(results) == len(operation.results), f"it computes {len(results)} results, but declares others")
        for result, declared in zip(results, operation.results.values(), strict=True):
            self._check(result, declared)
        self.types[operation] = [result.type for result in results if isinstance(result, Value)]
        return results

    def _region(self, block: Block, slots: ChainMap[str, Any], arguments: Sequence[Value]) -> list[Value]:
        with self._context.nested():
            results = self.block(block, slots.new_child(), arguments)
        require_known(results)
        if not all(isinstance(x, Value) for x in results):
            raise NodeError("a result of its region is not a tensor", "Use plain tensors.", Code.UNSUPPORTED_TYPE)
        return results

    def apply(self, operation: Operation, operands: Sequence[Any], regions: Sequence[Region]) -> list[Any]:
        if operation.name == "func.call":
            return self.call(operation.attributes.get("callee"), operands)
        if (importer := self.importers.find(operation.name)) is None:
            raise NodeError("this operator is not supported", "Express it with other operators.")
        require_known(operands)
        for type in operation.results.values():
            if type.element:
                self.dtype_of(type)
        # An attribute with a dialect's prefix is a mere annotation.
        attributes = {name: x for name, x in operation.attributes.items() if "." not in name}
        if unread := [x.reason for x in attributes.values() if isinstance(x, Unreadable)]:
            raise NodeError(unread[0], "Print the module with all its constants.", Code.INVALID_NODE)
        return importer(operands, attributes, partial(MlirNode, self, operation, regions))

    def _check(self, result: Any, declared: Type) -> None:
        if isinstance(result, Value) and declared.element:
            dims = result.shape if declared.dims is None else declared.dims
            pairs = zip(dims, result.shape, strict=False)
            fits = len(dims) == result.rank and all(stated is None or guard_equal(stated, n) for stated, n in pairs)
            require(
                fits and result.dtype == self.dtype_of(declared),
                f"its result is {result.type}, but is declared {declared.text[:200]}",
            )


def _stated_types(operation: Operation) -> list[TensorType | None]:
    return [
        None if t.dtype is None or t.shape is None or "quant" in t.text else TensorType(t.dtype, t.shape)
        for t in operation.results.values()
    ]


def _slot(slots: Mapping[str, Any], name: str) -> Any:
    require(name in slots, f"{name.removesuffix('#0')} is not defined")
    return slots[name]
