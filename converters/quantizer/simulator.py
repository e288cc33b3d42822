"""Runs graphs on ONNX Runtime. They share one file of weights, so trying another precision costs little."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from converters.engines.onnx.observing import Histogram, observe
from converters.engines.onnx.runtimes import run_file
from converters.engines.reference import Arrays
from converters.ir import Array, Graph, Value
from converters.targets.onnx.nodes import Names
from converters.targets.onnx.weights import WeightFile
from converters.targets.onnx.writer import write_model


class Simulator:
    def __init__(self, folder: Path) -> None:
        self._path, self._weights = folder / "model.onnx", WeightFile(folder / "weights")

    def _written(self, graph: Graph) -> Path:
        self._path.write_bytes(write_model(graph, self._weights).SerializeToString())
        return self._path

    def run(self, graph: Graph, samples: Sequence[Arrays]) -> list[dict[str, Array]]:
        return run_file(self._written(graph), samples)

    def observe(
        self, graph: Graph, counted: Mapping[Value, Value], averaged: Mapping[Value, Value], samples: Sequence[Arrays]
    ) -> tuple[dict[Value, Histogram], dict[Value, Array]]:
        """Histograms of the values of `counted`, and the means of those of `averaged`, by their keys."""
        if not counted and not averaged:
            return {}, {}
        names = Names(graph.inputs)
        for_counts, for_means = ({names.fresh("observed"): key for key in keys} for keys in (counted, averaged))
        outputs = {name: counted[x] for name, x in for_counts.items()} | {
            name: averaged[x] for name, x in for_means.items()
        }
        histograms, means = observe(self._written(Graph(graph.inputs, outputs)), samples, set(for_means))
        return {for_counts[name]: x for name, x in histograms.items()}, {
            for_means[name]: x for name, x in means.items()
        }
