"""Marks the cases of a parametrized test that only `make test-all` runs."""

import pytest

from converters.targets import TARGETS


def extended(*values, **keywords):
    return pytest.param(*values, marks=pytest.mark.extended, **keywords)


def quick_on(*targets):
    """Runs a test on these targets in `make test`, and on all targets in `make test-all`."""
    return pytest.mark.parametrize("target", [name if name in targets else extended(name) for name in TARGETS])
