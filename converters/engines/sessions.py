"""Keeps an engine's model open in a helper process, so that one call can depend on the one before."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from converters.engines.isolation import EngineError, HelperProcess

P = ParamSpec("P")
Held = TypeVar("Held")
Result = TypeVar("Result")

_numbers = itertools.count()
_open: dict[int, tuple[ExitStack, Any]] = {}  # Only the helper process fills this.


@dataclass(frozen=True)
class Remote(Generic[Held]):
    helper: HelperProcess
    number: int

    def __call__(self, method: Callable[Concatenate[Held, P], Result], *args: P.args, **kwargs: P.kwargs) -> Result:
        result: Result = self.helper(_call, self.number, method, args, kwargs)
        return result


@contextmanager
def kept_open(
    helper: HelperProcess, opener: Callable[P, AbstractContextManager[Held]], *args: P.args, **kwargs: P.kwargs
) -> Iterator[Remote[Held]]:
    """Enters the context manager `opener` in the helper process, and yields a handle to it. Raises EngineError."""
    helper(_enter, number := next(_numbers), opener, args, kwargs)
    try:
        yield Remote(helper, number)
    finally:
        with suppress(EngineError):
            helper(_leave, number)


def _enter(number: int, opener: Callable[..., AbstractContextManager[Any]], args: Any, kwargs: Any) -> None:
    stack = ExitStack()
    _open[number] = stack, stack.enter_context(opener(*args, **kwargs))


def _call(number: int, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return method(_open[number][1], *args, **kwargs)


def _leave(number: int) -> None:
    if number in _open:  # A helper that was restarted after a crash doesn't have it.
        _open.pop(number)[0].close()
