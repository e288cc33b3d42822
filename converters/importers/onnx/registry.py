"""Defines the table of ONNX importers, and the values that only ONNX has.

`importers/registry.py` says how to write an importer.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from converters.importers.registry import Registry
from converters.ir import Value

MICROSOFT = "com.microsoft"
ABSENT = object()  # An optional that holds nothing.

onnx_op = Registry()


@dataclass(frozen=True)
class Tensors:
    """An ONNX sequence."""

    items: tuple[Value, ...]


class Subgraph(ABC):
    """A graph attribute."""

    @property
    @abstractmethod
    def outputs(self) -> int: ...

    @abstractmethod
    def __call__(self, *arguments: Any, trial: bool = False) -> list[Any]:
        """Imports the subgraph, anew on each call. In a `trial`, a refusal is raised instead of reported."""


@dataclass(frozen=True)
class NodeInfo:
    opset: int
    outputs: Sequence[bool]  # True for each output that is asked for.
    stored_types: Sequence[int]  # The ONNX element type of each input that is a stored tensor, and otherwise 0.

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and self.outputs[output]
