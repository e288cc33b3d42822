"""Walks a parsed module, and calls each op's importer."""

import itertools
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from converters.diagnostics import Code, ConversionError, Diagnostic, NodeError, error
from converters.formats.mlir.syntax import Block, Function, Operation, Type, Unreadable
from converters.importers.mlir.interface import unsupported_type
from converters.importers.mlir.table import ANY_OTHER, Importers
from converters.ir import DType, Graph, Origin, TensorType, Value, constant, opaque, ops, parameter
from converters.ir.builder import building, current_builder
from converters.ir.types import BOOL, require
from converters.limits import current_limits, over_limit

Region = Callable[[Sequence[Value]], list[Value]]

_MALFORMED = (ValueError, TypeError, IndexError, KeyError, ArithmeticError, AttributeError)
_UNKNOWN: Any = object()  # The result of a refused op whose type the core IR lacks.


class _DependsOnUnknown(Exception):
    pass


@dataclass(frozen=True)
class Node:
    walker: "Walker"
    operation: Operation
    regions: Sequence[Region]

    @property
    def type(self) -> Type:
        return next(iter(self.operation.results.values()))

    @property
    def dtype(self) -> DType:
        return self.walker.dtype_of(self.type)

    @property
    def shape(self) -> tuple[int, ...]:
        if self.type.shape is None:
            raise NodeError("its shape is not known at conversion time", "Bind every dimension.", Code.DYNAMIC_OPERAND)
        return self.type.shape

    def loop(self, first: Sequence[Value]) -> list[Value]:
        """Of the op's two regions, the condition and the body."""
        condition, body = self.regions
        # Every branch of a conditional is computed, and a loop in one that is not taken must still end.
        reached = self.walker.reached
        return ops.while_loop(
            next(self.walker.loops), first, lambda x: _and(condition(x)[0].reshape(()), reached), body
        )

    def choice(self, taken: Sequence[Value], arguments: Sequence[Value]) -> list[Value]:
        """The results of the one region whose condition holds."""
        results: list[Value] = []
        for condition, region in zip(taken, self.regions, strict=True):
            if not condition.is_constant or condition.array:
                with self.walker.only_if(condition):
                    own = region(arguments)
                results = [ops.select(condition, *pair) for pair in zip(own, results, strict=True)] if results else own
        return results


def _and(condition: Value, other: Value) -> Value:
    return condition if other.is_constant else condition & other


class Walker:
    """Inlines calls, and turns each op at fault into an opaque one, so that one report names them all."""

    def __init__(self, functions: Mapping[str, Function], importers: Importers) -> None:
        self.functions, self.importers = functions, importers
        self.found: dict[Origin, Diagnostic] = {}
        self.types: dict[Operation, list[TensorType]] = {}  # As computed, with every dimension known.
        self.loops, self.reached = itertools.count(), constant(True, BOOL)
        self._depth, self._count = 0, itertools.count()
        self._stranded: list[Value] = []

    def graph(
        self, function: Function, types: Mapping[str, TensorType], names: Sequence[str]
    ) -> tuple[Graph | None, list[Diagnostic]]:
        inputs = {name: parameter(type) for name, type in types.items()}
        with building():
            try:
                results = self.run_entry(function, list(inputs.values()))
            except _MALFORMED as failure:
                message = f"The function {function.name} is malformed: {failure}."
                raise ConversionError(*self.found.values(), error(Code.INVALID_MODEL, message)) from None
        outputs = {name: x for name, x in zip(names, results, strict=True) if isinstance(x, Value)}
        if len(outputs) < len(names) and not self.found:
            raise ConversionError(error(Code.UNSUPPORTED_TYPE, "An output is not a tensor.", "Return plain tensors."))
        if not names and not self.found:
            raise ConversionError(error(Code.INVALID_MODEL, f"The function {function.name} returns nothing."))
        if len(outputs) < len(names):  # What leads up to the refused ops can still be checked against the target.
            outputs |= {f"#{number}": value for number, value in enumerate(self._stranded)}
        return Graph(inputs, outputs) if outputs else None, list(self.found.values())

    def run_entry(self, function: Function, arguments: Sequence[Value]) -> list[Any]:
        return self.block(function.body, ChainMap(), arguments)

    def call(self, name: str, arguments: Sequence[Any]) -> list[Any]:
        require(name in self.functions, f"there is no function {name}")
        return self.block(self.functions[name].body, ChainMap(), arguments)

    def block(self, block: Block, outer: ChainMap[str, Any], arguments: Sequence[Any]) -> list[Any]:
        if self._depth >= (deepest := current_limits().max_nesting):
            raise over_limit(f"Calls and regions nest more than {deepest} deep.", "max_nesting", Code.INVALID_MODEL)
        require(
            len(arguments) == len(block.arguments) or not block.arguments, "a region gets the wrong number of values"
        )
        require(block.operations and block.operations[-1].name.endswith((".return", ".yield")), "a block has no return")
        slots, origins = outer.new_child(dict(zip(block.arguments, arguments, strict=False))), current_builder().origins
        self._depth += 1
        try:
            for operation in block.operations[:-1]:
                slots.update(zip(operation.results, self._operation(operation, slots), strict=True))
        finally:
            self._depth, current_builder().origins = self._depth - 1, origins
        return [_slot(slots, name) for name in block.operations[-1].operands]

    @contextmanager
    def only_if(self, condition: Value) -> Iterator[None]:
        outer, self.reached = self.reached, _and(condition, self.reached)
        try:
            yield
        finally:
            self.reached = outer

    def dtype_of(self, type: Type) -> DType:
        if type.dtype is None:
            raise unsupported_type(type)
        return type.dtype

    def _operation(self, operation: Operation, slots: ChainMap[str, Any]) -> list[Any]:
        if next(self._count) > (most := current_limits().max_nodes):  # A region may be applied many times.
            raise over_limit(
                f"With its calls inlined, the model has over {most:,} ops.", "max_nodes", Code.INVALID_MODEL
            )
        origin = Origin(operation.location or "?", operation.name)
        current_builder().origins, operands = (origin,), []
        try:
            operands = [_slot(slots, name) for name in operation.operands]
            results = self.apply(operation, operands, [partial(self._region, x, slots) for x in operation.regions])
            require(len(results) == len(operation.results), f"it has {len(results)} results")
            for result, declared in zip(results, operation.results.values(), strict=True):
                self._check(result, declared)
            self.types[operation] = [result.type for result in results if isinstance(result, Value)]
            return results
        except NodeError as refusal:
            self.found.setdefault(origin, refusal.at(*origin))
        except _MALFORMED as failure:
            hint = "Check the dimensions that you bound, and that the module is valid."
            self.found.setdefault(origin, NodeError(str(failure), hint, Code.INVALID_NODE).at(*origin))
        except _DependsOnUnknown:
            pass
        self._stranded += (values := [x for x in operands if isinstance(x, Value)])
        return [
            _UNKNOWN
            if t.dtype is None or t.shape is None or "quant" in t.text
            else opaque(TensorType(t.dtype, t.shape), *values)
            for t in operation.results.values()
        ]

    def _region(self, block: Block, slots: ChainMap[str, Any], arguments: Sequence[Value]) -> list[Value]:
        results = self.block(block, slots, arguments)
        if any(result is _UNKNOWN for result in results):
            raise _DependsOnUnknown
        return results

    def apply(self, operation: Operation, operands: Sequence[Any], regions: Sequence[Region]) -> list[Any]:
        if operation.name == "func.call":
            return self.call(operation.attributes["callee"], operands)
        if operation.name not in self.importers:
            raise NodeError("this operator is not supported", "Express it with other operators.")
        if any(x is _UNKNOWN for x in operands):
            raise _DependsOnUnknown
        for type in operation.results.values():
            if type.element:
                self.dtype_of(type)
        function, keywords = self.importers[operation.name]
        attributes = {name: x for name, x in operation.attributes.items() if "." not in name}
        if ANY_OTHER not in keywords and (unknown := sorted(attributes.keys() - keywords)):
            raise NodeError(f"the attribute {', '.join(unknown)} is not supported", "Export the op without it.")
        if unread := [x.reason for x in attributes.values() if isinstance(x, Unreadable)]:
            raise NodeError(unread[0], "Print the module with all its constants.", Code.INVALID_NODE)
        node = {"node": Node(self, operation, regions)} if "node" in keywords else {}
        results = function(*operands, **attributes, **node)
        return results if isinstance(results, list) else [results]

    def _check(self, result: Any, declared: Type) -> None:
        if isinstance(result, Value) and declared.element:
            dims = result.shape if declared.dims is None else declared.dims
            fits = len(dims) == result.rank and all(d in (None, n) for d, n in zip(dims, result.shape, strict=True))
            require(
                fits and result.dtype == self.dtype_of(declared), f"it gives {result.type}, not {declared.text[:200]}"
            )


def _slot(slots: Mapping[str, Any], name: str) -> Any:
    require(name in slots, f"{name.removesuffix('#0')} is not defined")
    return slots[name]
