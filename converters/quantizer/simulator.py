"""Runs graphs on ONNX Runtime. They share one file of weights, so trying another precision costs little."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from converters.engines.onnx.observing import DEEPEST_PART, Histogram, Moments, Patches, observe, second_moments
from converters.engines.onnx.runtimes import run_file
from converters.engines.reference import Arrays
from converters.ir import Array, Graph, Value
from converters.ir.module import with_outputs
from converters.ir.symbols import static
from converters.targets.onnx.nodes import Names
from converters.targets.onnx.weights import WeightFile
from converters.targets.onnx.writer import write_model

_MOST_BYTES = 1 << 29  # Of second moments at a time.


class Simulator:
    def __init__(self, folder: Path) -> None:
        """Writes models into `folder`, which must last as long as any of them is run."""
        self._folder, self._weights, self._numbers = folder, WeightFile(folder / "weights"), itertools.count()

    def _written(self, graph: Graph, name: str = "trial.onnx") -> Path:
        (self._folder / name).write_bytes(write_model(graph, self._weights).SerializeToString())
        return self._folder / name

    def kept(self, graph: Graph) -> Path:
        """Writes a model that later trials do not replace."""
        return self._written(graph, f"{next(self._numbers)}.onnx")

    def run(self, graph: Graph, samples: Sequence[Arrays]) -> list[dict[str, Array]]:
        return run_file(self._written(graph), samples)

    def moments(
        self,
        graph: Graph,
        read: Sequence[tuple[Value, Patches]],
        samples: Sequence[Arrays],
        most_rows: int,
        to_legal: Callable[[Graph], Graph] = lambda x: x,
    ) -> Iterator[tuple[tuple[Value, Patches], Moments]]:
        """Yields the second moments of the products' inputs. A large model is run once for each share of them."""
        sizes = ((depth := patches.depth(static(x.shape[-1]))) * min(depth, DEEPEST_PART) * 4 for x, patches in read)
        for _, share in itertools.groupby(
            zip(read, itertools.accumulate(sizes), strict=True), lambda x: x[1] // _MOST_BYTES
        ):
            names = Names(graph.inputs)
            wanted = {names.fresh("observed"): key for key, _ in share}
            model = self._written(to_legal(with_outputs(graph, {name: x for name, (x, _) in wanted.items()})))
            found = second_moments(model, samples, {name: key[1] for name, key in wanted.items()}, most_rows)
            yield from ((key, found.pop(name)) for name, key in wanted.items())

    def observe(
        self, graph: Graph, counted: Mapping[Value, Value], averaged: Mapping[Value, Value], samples: Sequence[Arrays]
    ) -> tuple[dict[Value, Histogram], dict[Value, Array]]:
        """Returns histograms of the values of `counted`, and the means of those of `averaged`, by their keys."""
        if not counted and not averaged:
            return {}, {}
        names = Names(graph.inputs)
        for_counts, for_means = ({names.fresh("observed"): key for key in keys} for keys in (counted, averaged))
        outputs = {name: counted[x] for name, x in for_counts.items()} | {
            name: averaged[x] for name, x in for_means.items()
        }
        histograms, means = observe(self._written(with_outputs(graph, outputs)), samples, set(for_means))
        return {for_counts[name]: x for name, x in histograms.items()}, {
            for_means[name]: x for name, x in means.items()
        }
