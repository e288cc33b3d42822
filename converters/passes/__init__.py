"""Rewrites from graph to graph, and the lists in which a target names them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Concatenate, ParamSpec

from converters.ir import Graph
from converters.ir.rewrite import in_every_region
from converters.report import Report

Settings = ParamSpec("Settings")


class Declined(Exception):
    """A kernel or an integer form can't give this op's result, so a more general way is taken. The message says why."""


def decline_unless(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


@dataclass(frozen=True)
class Pass:
    name: str  # That of its function.
    run: Callable[[Graph, Report], Graph]


@dataclass(frozen=True)
class PassGroup:
    """Passes that run one after the other. Users get the IR after each stage."""

    name: str
    passes: Sequence[Pass]


def rewriting(
    function: Callable[Concatenate[Graph, Settings], Graph], *args: Settings.args, **kwargs: Settings.kwargs
) -> Pass:
    """A pass that only looks at one graph, and keeps the types of its inputs and outputs. Each region gets it too."""

    def transform(graph: Graph) -> Graph:
        return function(graph, *args, **kwargs)

    return Pass(function.__name__, lambda graph, _: in_every_region(transform, graph))


def reporting(
    function: Callable[Concatenate[Graph, Report, Settings], Graph], *args: Settings.args, **kwargs: Settings.kwargs
) -> Pass:
    """A pass that also adds its findings to the report. It runs once, and sees to the regions itself."""
    return Pass(function.__name__, lambda graph, report: function(graph, report, *args, **kwargs))
