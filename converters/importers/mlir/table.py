"""A table of importers.

An importer takes an op's operands by position and its attributes by keyword. An attribute that it doesn't list is
refused, unless it has a dialect's prefix, which marks it as a mere annotation. A keyword `node` receives a Node.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

Importer = TypeVar("Importer", bound=Callable[..., Any])

ANY_OTHER = "**"


class Importers(dict[str, tuple[Callable[..., Any], frozenset[str]]]):
    def __init__(self, dialect: str) -> None:
        self.dialect = dialect

    def __call__(self, *names: str) -> Callable[[Importer], Importer]:
        def register(function: Importer) -> Importer:
            named = (p for p in inspect.signature(function).parameters.values() if p.kind >= p.KEYWORD_ONLY)
            keywords = frozenset(p.name if p.kind is p.KEYWORD_ONLY else ANY_OTHER for p in named)
            self.update({name if "." in name else f"{self.dialect}.{name}": (function, keywords) for name in names})
            return function

        return register
