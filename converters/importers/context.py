"""Tracks what the walk over any format's model needs: limits, the refused nodes, and their stand-ins."""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from converters.diagnostics import Code, ConversionError, Diagnostic, NodeError
from converters.ir import Graph, Origin, TensorType, Value, opaque
from converters.ir.builder import OPAQUE, PARAMETER, current_builder
from converters.ir.graph import in_order
from converters.ir.types import TypeRuleError
from converters.limits import current_limits, how_to_raise, over_limit

# An importer raises these to blame the model. Any other exception is an internal error.
REFUSALS = NodeError, TypeRuleError


class Unknown:
    """The result of a refused node whose type is unknown too."""


UNKNOWN = Unknown()


class DependsOnUnknown(Exception):
    """Raised for a node that reads an unknown result. It can't be checked, and is not at fault."""


def require_known(values: Sequence[Any]) -> None:
    if any(x is UNKNOWN for x in values):
        raise DependsOnUnknown


@dataclass(frozen=True)
class NodeImport:
    """Describes how a walker imports one node."""

    origin: Origin
    operands: Sequence[Any]
    build: Callable[[], Sequence[Any]]  # Returns the node's results.
    # Returns the types that the format states, without `build`.
    result_types: Callable[[], Sequence[TensorType | None]]
    # Returns what the format's own tools find wrong with the node, if anything. It is called only if `build` crashes.
    why_invalid: Callable[[], str | None] = lambda: None


class ImportContext:
    """Imports nodes. A refused node becomes an opaque op and the walk goes on, so that one report names them all."""

    def __init__(self, invalid_hint: str, nesting_code: Code) -> None:
        self.found: list[Diagnostic] = []
        self._invalid_hint, self._nesting_code = invalid_hint, nesting_code
        self._blamed: set[Origin] = set()
        self._stranded: list[Value] = []  # The operands of refused nodes.
        self._imported = itertools.count()
        self._depth = 0
        self._is_raising = False

    @contextmanager
    def nested(self) -> Iterator[None]:
        """Counts one more level of calls or subgraphs against the limit on nesting."""
        builder = current_builder()
        origins = builder.origins
        if self._depth >= (deepest := current_limits().max_nesting):
            reason = f"functions or subgraphs nest more than {deepest} deep"
            raise ConversionError(origins[0].blame(NodeError(reason, how_to_raise("max_nesting"), self._nesting_code)))
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            builder.origins = origins

    @contextmanager
    def raising(self) -> Iterator[None]:
        """Raises failures to the enclosing importer, which may try another way, instead of reporting them."""
        outer, self._is_raising = self._is_raising, True
        try:
            yield
        finally:
            self._is_raising = outer

    def import_node(self, node: NodeImport) -> Sequence[Any]:
        if next(self._imported) > (most := current_limits().max_nodes):  # A body may be imported many times.
            raise over_limit(f"With its calls and loops written out, the model has over {most:,} nodes.", "max_nodes")
        current_builder().origins = (node.origin,)
        try:
            return node.build()
        except (ConversionError, MemoryError):
            raise
        except Exception as failure:
            if self._is_raising:
                raise
            return self._stand_ins(node, failure)

    def _stand_ins(self, node: NodeImport, failure: Exception) -> list[Value | Unknown]:
        values = [x for x in node.operands if isinstance(x, Value)]
        if node.origin not in self._blamed and not _is_echo(failure, values):
            self._blamed.add(node.origin)
            self.found.append(node.origin.blame(self._explained(failure, node.why_invalid)))
        self._stranded += values
        return [UNKNOWN if type is None else opaque(type, *values) for type in node.result_types()]

    def _explained(self, failure: Exception, why_invalid: Callable[[], str | None]) -> NodeError:
        if isinstance(failure, REFUSALS):
            return self.as_refusal(failure)
        if reason := why_invalid():
            return NodeError(reason, self._invalid_hint, Code.INVALID_NODE)
        logging.getLogger(__name__).debug("an importer failed", exc_info=failure)
        reason = f"its importer failed unexpectedly: {type(failure).__name__}: {failure}"
        return NodeError(
            reason, "This is a bug in the converter, not in the model. Please report it.", Code.INTERNAL_ERROR
        )

    def as_refusal(self, failure: NodeError | TypeRuleError) -> NodeError:
        if isinstance(failure, NodeError):
            return failure
        return NodeError(str(failure), self._invalid_hint, Code.INVALID_NODE)

    def graph(self, inputs: Mapping[str, Value], results: Mapping[str, Any]) -> Graph | None:
        """Builds the graph.

        If a result is missing, the operands of the refused nodes become outputs, so that they are still checked against
        the target.
        """
        outputs = {name: x for name, x in results.items() if isinstance(x, Value)}
        if len(outputs) < len(results):
            outputs |= {f"#{number}": x for number, x in enumerate(_outside_loops(self._stranded, inputs))}
        return Graph(inputs, outputs) if outputs else None


def _is_echo(failure: Exception, operands: Sequence[Value]) -> bool:
    """True if the failure only follows from the refusal of an earlier node."""
    if isinstance(failure, NodeError) and failure.code is Code.DYNAMIC_OPERAND:
        return any(x.prim is OPAQUE for x in in_order(operands))
    return isinstance(failure, DependsOnUnknown)


def _outside_loops(values: Sequence[Value], inputs: Mapping[str, Value]) -> list[Value]:
    own, inside = set(inputs.values()), set[Value]()
    for op in in_order(values):
        if (op.prim is PARAMETER and op not in own) or not inside.isdisjoint(op.operands):
            inside.add(op)
    return [x for x in values if x not in inside]
