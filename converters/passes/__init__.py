"""Passes from module to module, and the named groups in which they run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Concatenate, ParamSpec

from converters.diagnostics import ConversionError, Diagnostic
from converters.ir import Graph, Module
from converters.ir.rewrite import in_every_region
from converters.manifest import Manifest

Settings = ParamSpec("Settings")


class Declined(Exception):
    """A kernel or an integer form can't compute this op, so a more general route is taken. The message says why."""


def decline_unless(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


@dataclass
class PassContext:
    """Holds what a pass may read and add to, besides its module."""

    manifest: Manifest = field(default_factory=lambda: Manifest(target=""))
    diagnostics: list[Diagnostic] = field(default_factory=list)
    left_in_float: dict[str, str] = field(default_factory=dict)  # The quantizer's reason for each such source node.

    @property
    def errors(self) -> list[Diagnostic]:
        return [found for found in self.diagnostics if found.severity == "error"]

    def stop_on_errors(self) -> None:
        if self.errors:
            raise ConversionError


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[[Module, PassContext], Module]


@dataclass(frozen=True)
class PassGroup:
    """Passes that run one after the other. Each group is a stage of the report, and users get the IR after it."""

    name: str
    passes: Sequence[Pass]


def module_pass(
    function: Callable[Concatenate[Module, PassContext, Settings], Module],
    *args: Settings.args,
    **kwargs: Settings.kwargs,
) -> Pass:
    """Makes a pass of a function that may change the entry points, their tensors and the symbols."""
    return Pass(function.__name__, lambda module, context: function(module, context, *args, **kwargs))


def rewriting(
    function: Callable[Concatenate[Graph, Settings], Graph], *args: Settings.args, **kwargs: Settings.kwargs
) -> Pass:
    """Makes a pass that rewrites each entry point and each region, and keeps the types of their inputs and outputs."""

    def transform(graph: Graph) -> Graph:
        return function(graph, *args, **kwargs)

    return Pass(function.__name__, lambda module, _: module.map(lambda graph: in_every_region(transform, graph)))


def reporting(
    function: Callable[Concatenate[Graph, PassContext, Settings], Graph],
    *args: Settings.args,
    **kwargs: Settings.kwargs,
) -> Pass:
    """Makes a pass that also adds findings. The function gets each entry point, and handles the regions itself."""

    def transform(graph: Graph, context: PassContext) -> Graph:
        known = len(found := context.diagnostics)
        graph = function(graph, context, *args, **kwargs)
        found[known:] = [new for new in found[known:] if new not in found[:known]]  # Entry points share their nodes.
        return graph

    return Pass(function.__name__, lambda module, context: module.map(lambda graph: transform(graph, context)))
