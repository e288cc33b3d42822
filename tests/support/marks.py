"""Marks the cases of a parametrized test that only `make test-all` runs."""

import pytest

from converters.targets import TARGETS
from tests.support.vela import U55, U85


def extended(*values, **keywords):
    return pytest.param(*values, marks=pytest.mark.extended, **keywords)


def quick_on(*targets):
    """Runs a test on these targets in `make test`, and on all targets in `make test-all`."""
    return pytest.mark.parametrize("target", [name if name in targets else extended(name) for name in TARGETS])


def quick_on_and_npus(*targets):
    """Like `quick_on`, and also for an Ethos-U55 and an Ethos-U85, which have integer forms of their own."""
    return pytest.mark.parametrize("target", [x if x in targets else extended(x) for x in (*TARGETS, U55, U85)])
