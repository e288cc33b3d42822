"""Marks a single case of a parametrized test as one that only `make test-all` runs."""

import pytest


def extended(*values, **keywords):
    return pytest.param(*values, marks=pytest.mark.extended, **keywords)
