"""Property tests that run on every target."""

import inspect
import zlib

from hypothesis import given, seed, settings

USUAL_EXAMPLES = 25
# These build each example with a compiler. A seeded run gives them this share of the examples.
COMPILING_TARGETS = {"hexagon": 1 / 2, "adreno": 1 / 4}


def given_on_target(*strategies, examples=USUAL_EXAMPLES, **named_strategies):
    """Like `given`, for a test that takes `target`. Each target gets examples of its own."""

    def decorate(check):
        def test(**arguments):
            prepared = given(*strategies, **named_strategies)(check)
            count = examples * settings.default.max_examples / USUAL_EXAMPLES
            if settings.default.derandomize:
                count *= COMPILING_TARGETS.get(arguments["target"], 1)
                prepared = seed(zlib.crc32(repr(arguments).encode()))(prepared)
            settings(max_examples=max(int(count), 2))(prepared)(**arguments)

        test.__name__, test.__doc__ = check.__name__, check.__doc__
        test.__signature__ = inspect.signature(given(*strategies, **named_strategies)(check))
        return test

    return decorate
