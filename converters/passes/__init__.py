"""Rewrites from graph to graph, and the lists in which a target names them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Concatenate, ParamSpec

from converters.ir import Graph
from converters.report import Report

Settings = ParamSpec("Settings")


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[[Graph, Report], Graph]


@dataclass(frozen=True)
class Stage:
    """Passes that run one after the other. Users get the IR after each stage."""

    name: str
    passes: Sequence[Pass]


def rewriting(
    function: Callable[Concatenate[Graph, Settings], Graph], *args: Settings.args, **kwargs: Settings.kwargs
) -> Pass:
    """A pass that only looks at a graph. It is named after its function."""
    return Pass(function.__name__, lambda graph, _: function(graph, *args, **kwargs))


def reporting(
    function: Callable[Concatenate[Graph, Report, Settings], Graph], *args: Settings.args, **kwargs: Settings.kwargs
) -> Pass:
    """A pass that also adds its findings to the report. It is named after its function."""
    return Pass(function.__name__, lambda graph, report: function(graph, report, *args, **kwargs))
