"""The table of ONNX importers, and helpers for writing them.

An importer takes the node's inputs by position (None for an omitted one) and its attributes by keyword.
An attribute that it doesn't list is refused, never ignored. A keyword `node` receives a NodeInfo.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from converters.diagnostics import Code, NodeError
from converters.ir import Array, Value, ops
from converters.ir.symbols import Size
from converters.ir.types import require

MICROSOFT = "com.microsoft"
ABSENT = object()  # An optional that holds nothing.


@dataclass(frozen=True)
class Tensors:
    """An ONNX sequence."""

    items: tuple[Value, ...]


class Subgraph(Protocol):
    """A graph attribute. Each call imports it anew. In a `trial`, a refusal is raised instead of reported."""

    @property
    def outputs(self) -> int: ...

    def __call__(self, *arguments: Any, only_if: Value | None = None, trial: bool = False) -> list[Any]: ...


Results = Value | Tensors | Sequence[Value | Tensors]
Function = TypeVar("Function", bound=Callable[..., Results])


@dataclass(frozen=True)
class NodeInfo:
    opset: int
    outputs: Sequence[bool]  # Whether each output is asked for.
    stored_types: Sequence[int]  # For an input that is a stored tensor, its ONNX element type; otherwise 0.
    reached: Value  # Whether every If around the node takes its branch.
    new_loop: Callable[[], int]

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and self.outputs[output]


@dataclass(frozen=True)
class Importer:
    since: int
    function: Callable[..., Results]
    keywords: frozenset[str]


IMPORTERS: dict[tuple[str, str], list[Importer]] = {}


def onnx_op(
    *names: str, since: int = 1, domain: str = "", like: Callable[..., Any] | None = None
) -> Callable[[Function], Function]:
    """Registers an importer from opset `since` up to the next one registered for the same operator.

    With `like`, it takes that function's attributes too.
    """

    def register(function: Function) -> Function:
        parameters = [p for f in (function, like or function) for p in inspect.signature(f).parameters.values()]
        keywords = frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        for name in names:
            IMPORTERS.setdefault((domain, name), []).append(Importer(since, function, keywords))
        return function

    return register


def find_importer(domain: str, name: str, opset: int) -> Importer | None:
    candidates = [importer for importer in IMPORTERS.get((domain, name), ()) if importer.since <= opset]
    return max(candidates, key=lambda importer: importer.since, default=None)


def known(value: Value, what: str) -> Array:
    """The data of an operand that decides a shape or an axis."""
    if (data := ops.known_sizes(value)) is None:
        hint = "Make it a constant or an initializer, or compute it from input shapes alone."
        raise NodeError(f"its {what} must be known at conversion time", hint, Code.DYNAMIC_OPERAND)
    return data


def ints(value: Value | Sequence[int], what: str) -> list[int]:
    """A list that is an attribute in old opsets and an input in new ones."""
    listed: Any = known(value, what).reshape(-1) if isinstance(value, Value) else value
    return [n if isinstance(n, Size) else int(n) for n in listed]  # type: ignore[misc]


def either(operand: Value | None, attribute: Sequence[int] | None, what: str) -> list[int] | None:
    given = attribute if operand is None else operand
    return None if given is None else ints(given, what)


def axis_in(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axes_in(axes: Sequence[int], rank: int) -> list[int]:
    return [axis_in(axis, rank) for axis in axes]


def one_of(name: str, given: Any, *choices: Any) -> None:
    require(given in choices, f"{name}={given} is not one of {', '.join(map(str, choices))}")
