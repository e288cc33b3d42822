"""Property tests in which every example converts a model."""

import inspect
import zlib

import pytest
from hypothesis import given, seed, settings

from tests.support.marks import extended

USUAL_EXAMPLES = 25
# These build each example with a compiler. A seeded run gives them this share of the examples.
COMPILING_TARGETS = {"hexagon": 1 / 2, "adreno": 1 / 4}


def _draw(prepared, examples, arguments):
    count = examples * settings.default.max_examples / USUAL_EXAMPLES
    if settings.default.derandomize and "target" in arguments:
        count *= COMPILING_TARGETS.get(arguments["target"], 1)
        prepared = seed(zlib.crc32(repr(arguments).encode()))(prepared)
    settings(max_examples=max(int(count), 2))(prepared)(**arguments)


def given_on_target(*strategies, examples=USUAL_EXAMPLES, **named_strategies):
    """Like `given`, for a test that takes `target`. Each target gets examples of its own."""

    def decorate(check):
        def test(**arguments):
            _draw(given(*strategies, **named_strategies)(check), examples, arguments)

        test.__name__, test.__doc__ = check.__name__, check.__doc__
        test.__signature__ = inspect.signature(given(*strategies, **named_strategies)(check))
        return test

    return decorate


def swept(*strategies, examples=USUAL_EXAMPLES, quick=(), further=()):
    """Like `given`, but `make test` runs only the `quick` examples. `make test-all` adds `further` and drawn ones."""
    cases = [pytest.param(values, id=f"quick{number}") for number, values in enumerate(quick)]
    cases += [extended(values, id=f"further{number}") for number, values in enumerate(further)]

    def decorate(check):
        names = list(inspect.signature(check).parameters)
        own, drawn = names[: -len(strategies)], names[-len(strategies) :]

        def test(chosen, **arguments):
            if chosen is None:
                _draw(given(*strategies)(check), examples, arguments)
            else:
                check(**arguments, **dict(zip(drawn, chosen, strict=True)))

        test.__name__, test.__doc__ = check.__name__, check.__doc__
        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ("chosen", *own)]
        test.__signature__ = inspect.Signature(parameters)
        return pytest.mark.parametrize("chosen", [*cases, extended(None, id="drawn")])(test)

    return decorate
