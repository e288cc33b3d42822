"""Marks for single cases of a parametrized test. pyproject.toml says what each means."""

import pytest


def slow(*values, **keywords):
    return pytest.param(*values, marks=pytest.mark.slow, **keywords)


def extended(*values, **keywords):
    return pytest.param(*values, marks=pytest.mark.extended, **keywords)
