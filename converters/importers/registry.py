"""Defines a format's table of importers.

An importer is a plain function. It takes a node's operands by position (None for an omitted one) and its attributes by
keyword, and a keyword `node` receives what else the format knows. Its signature is the contract: a node with other
operands or attributes than it states is refused before the function is called.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import UnionType
from typing import Any, TypeVar, Union, get_args, get_origin

import numpy as np

from converters.diagnostics import NodeError
from converters.ir import Role, Value
from converters.ir.types import require

Function = TypeVar("Function", bound=Callable[..., Any])

_ALSO_TAKES: dict[type, tuple[type, ...]] = {float: (float, int), bool: (bool, int)}


def _fits(value: Any, annotation: Any) -> bool:
    origin = get_origin(annotation)
    if origin is None:
        return annotation is Any or isinstance(value, _ALSO_TAKES.get(annotation, annotation))
    if origin in (Union, UnionType):
        return any(_fits(value, choice) for choice in get_args(annotation))
    if origin is Sequence:
        items = value.tolist() if isinstance(value, np.ndarray) else value
        return isinstance(items, list | tuple) and all(_fits(item, get_args(annotation)[0]) for item in items)
    return isinstance(value, origin)


def _described(value: Any) -> str:
    if isinstance(value, Value):
        return "a tensor"
    return "missing" if value is None else f"of the wrong kind ({type(value).__name__})"


@dataclass(frozen=True)
class Importer:
    function: Callable[..., Any]
    since: int = 1  # The first version of the operator that it reads.
    role: Role = Role.COMPUTE
    like: Callable[..., Any] | None = None  # A function whose attributes the importer also takes, and passes on.

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())

    @cached_property
    def _positional(self) -> list[inspect.Parameter]:
        return [p for p in self._parameters if p.kind <= p.VAR_POSITIONAL]

    @cached_property
    def _keywords(self) -> dict[str, inspect.Parameter]:
        borrowed = inspect.signature(self.like).parameters.values() if self.like else ()
        return {p.name: p for p in (*borrowed, *self._parameters) if p.kind is p.KEYWORD_ONLY}

    @cached_property
    def _takes_any_attribute(self) -> bool:
        return self.like is None and any(p.kind is p.VAR_KEYWORD for p in self._parameters)

    def __call__(self, operands: Sequence[Any], attributes: Mapping[str, Any], node: Callable[[], object]) -> list[Any]:
        self._check_operands(operands)
        self._check_attributes(attributes)
        if "node" in self._keywords:
            attributes = {**attributes, "node": node()}
        results = self.function(*operands, **attributes)
        return list(results) if isinstance(results, list | tuple) else [results]

    def _check_operands(self, operands: Sequence[Any]) -> None:
        stated = self._positional
        takes_more = bool(stated) and stated[-1].kind is inspect.Parameter.VAR_POSITIONAL
        require(takes_more or len(operands) <= len(stated), f"it takes {len(stated)} operands, got {len(operands)}")
        for number, operand in enumerate(operands):
            annotation = stated[min(number, len(stated) - 1)].annotation
            if not _fits(operand, Value if annotation is inspect.Parameter.empty else annotation):
                require(False, f"operand {number} is {_described(operand)}")
        for number, parameter in enumerate(stated[len(operands) :], len(operands)):
            is_optional = parameter.default is not parameter.empty or parameter.kind is parameter.VAR_POSITIONAL
            require(is_optional, f"operand {number} is missing")

    def _check_attributes(self, attributes: Mapping[str, Any]) -> None:
        unknown = sorted(name for name in attributes if name not in self._keywords or name == "node")
        if unknown and not self._takes_any_attribute:
            raise NodeError(f"the attribute {', '.join(unknown)} is not supported", "Export the node without it.")
        for name, parameter in self._keywords.items():
            if name in attributes:
                require(_fits(attributes[name], parameter.annotation), f"the attribute {name} has the wrong type")
            else:
                require(name == "node" or parameter.default is not parameter.empty, f"the attribute {name} is missing")


def qualified(domain: str, name: str) -> str:
    return f"{domain}.{name}" if domain else name


class Registry:
    """A table of importers.

    As a decorator, it registers one from version `since` up to the operator's next importer.
    """

    def __init__(self, domain: str = "") -> None:
        self._domain = domain  # The domain of the names that have none.
        self.importers: dict[str, list[Importer]] = {}

    def __call__(
        self,
        *names: str,
        since: int = 1,
        domain: str | None = None,
        role: Role = Role.COMPUTE,
        like: Callable[..., Any] | None = None,
    ) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            for name in names:
                key = name if "." in name else qualified(domain or self._domain, name)
                self.importers.setdefault(key, []).append(Importer(function, since, role, like))
            return function

        return register

    def find(self, name: str, version: int = 1) -> Importer | None:
        candidates = [importer for importer in self.importers.get(name, ()) if importer.since <= version]
        return max(candidates, key=lambda importer: importer.since, default=None)

    def role_of(self, name: str) -> Role:
        return self.importers[name][0].role if name in self.importers else Role.COMPUTE
