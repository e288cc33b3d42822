"""Limits on a model's size. A small file can expand to an enormous graph or tensor, and is refused before it does."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from pydantic import BaseModel, Field

from converters.diagnostics import Code, ConversionError, error


class ModelLimits(BaseModel):
    max_unpacked_mb: int = Field(65536, gt=0)
    max_archive_files: int = Field(100_000, gt=0)
    max_nodes: int = Field(2_000_000, gt=0)
    max_nesting: int = Field(64, gt=0, le=96)  # Importers recurse, and more would overflow Python's stack.
    max_constant_mb: int = Field(16384, gt=0)
    max_input_mb: int = Field(8192, gt=0)


_DEFAULTS = ModelLimits()
_limits: ContextVar[ModelLimits] = ContextVar("limits", default=_DEFAULTS)
current_limits = _limits.get


@contextmanager
def limited_by(limits: ModelLimits) -> Iterator[None]:
    token = _limits.set(limits)
    try:
        yield
    finally:
        _limits.reset(token)


def how_to_raise(limit: str) -> str:
    return f"If that is intended, raise LOWERDECK_{limit.upper()}."


def over_limit(message: str, limit: str, code: Code = Code.SIZE_LIMIT) -> ConversionError:
    return ConversionError(error(code, message, how_to_raise(limit)))


def check_node_count(entry: Counter[str], functions: Mapping[str, Counter[str]]) -> None:
    """Raises ConversionError if the model has too many nodes once its calls are inlined.

    Each counter says how often the entry point, or a function, uses each operator or function.
    """
    limits, sizes = current_limits(), dict[str, int]()

    def inlined(body: Counter[str], depth: int) -> int:
        for name in body:
            if name in functions and name not in sizes and depth <= limits.max_nesting:
                sizes[name] = 0  # Ends a recursion, which the nesting limit reports.
                sizes[name] = inlined(functions[name], depth + 1)
        return sum(uses * (1 + sizes.get(name, 0)) for name, uses in body.items())

    if (count := inlined(entry, 0)) > limits.max_nodes:
        message = f"With its calls inlined the model has {count:,} nodes, over the limit of {limits.max_nodes:,}."
        raise over_limit(message, "max_nodes")
