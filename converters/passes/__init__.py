"""Rewrites that know no target, and the legalization driver."""

from collections.abc import Callable

from converters.ir import Graph
from converters.report import Report

Pass = Callable[[Graph, Report], Graph]
