"""What a target is given: graphs that share their weights, and state that lives between their calls."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from converters.ir.graph import Graph

MAIN = "main"


@dataclass(frozen=True)
class Module:
    entries: Mapping[str, Graph]
    # Each of these is an input and an output of every entry. No op reads the input once the output is computed, so a
    # target keeps both in one place.
    state: Sequence[str] = ()

    @classmethod
    def of(cls, graph: Graph) -> "Module":
        return cls({MAIN: graph})

    @property
    def main(self) -> Graph:
        """Of a module with one entry, as most are."""
        return self.entries[MAIN]

    def map(self, change: Callable[[Graph], Graph]) -> "Module":
        return Module({name: change(graph) for name, graph in self.entries.items()}, self.state)
