"""The quantized module as ONNX: the reference for the artifact, and the file model.quantized.onnx."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from converters.diagnostics import Code, ConversionError, error
from converters.engines.isolation import EngineError
from converters.engines.onnx.runtimes import reference_for_export, run_file
from converters.engines.reference import Arrays
from converters.formats.artifacts import QUANTIZED_MODEL
from converters.importers.graph_source import GraphSource
from converters.importers.open_inputs import open_inputs
from converters.importers.source import Source
from converters.ir import Graph, Module
from converters.ir.symbols import NeedsStaticShape, Symbols
from converters.options import Options
from converters.quantizer.simulator import Simulator
from converters.report import QuantizationLoss, QuantizationSummary
from converters.targets.compiler import Compiler
from converters.targets.onnx.grids import with_grids_restated
from converters.targets.onnx.native import in_native_form
from converters.targets.onnx.writer import write_native
from converters.targets.recorder import Recorder

_LARGEST_FILE = 2**31 - 2**24
_SAME_NOISE = 2  # An export with open dimensions may have this multiple of the artifact's noise, by other roundings.


@dataclass(frozen=True)
class QuantizerJob:
    source: Source
    module: Module
    samples: Sequence[Arrays] | None
    compiler: Compiler[Any]
    recorder: Recorder
    simulator: Simulator


class ExportedSource(GraphSource):
    """A module whose reference is ONNX Runtime, which runs an ONNX export of it or of any part of it."""

    suffix = ".onnx"

    def __init__(self, module: Module, simulator: Simulator, to_legal: Callable[[Graph], Graph] = lambda x: x) -> None:
        super().__init__(module)
        self._simulator, self.to_legal = simulator, to_legal
        self.legal = cache(lambda: to_legal(module.main))
        self.references = [reference_for_export(cache(lambda: simulator.kept(self.legal())))]

    def like(self, module: Module) -> "ExportedSource":
        return ExportedSource(module, self._simulator, self.to_legal)

    def save(self, path: Path) -> bool:
        path.write_bytes(_as_onnx(self.legal()))
        return True


@dataclass(frozen=True)
class QuantizerResult:
    source: ExportedSource
    summary: QuantizationSummary
    losses: list[QuantizationLoss]
    samples: Sequence[Arrays] | None  # The user's, in the order in which they should be verified.


def _as_onnx(legal: Graph) -> bytes:
    if sum(op.array.nbytes for op in legal.all_ops if op.is_constant) >= _LARGEST_FILE:
        message = "The model's weights are over 2 GB, which no single ONNX file can be."
        raise ConversionError(error(Code.SIZE_LIMIT, message, "Cut it into parts with cut_inputs and cut_outputs."))
    return bytes(write_native(with_grids_restated(in_native_form(legal))).SerializeToString())


def _open_graphs(source: Source, sample: Arrays) -> Iterator[Graph]:
    """Yields the source with all its open dimensions, and then with only the leading ones, if it can be read so."""
    shapes = {name: x.shape for name, x in sample.items()}
    inner = {
        f"{one.name}_{axis}" if dim is None else dim: size
        for one in source.inputs
        for axis, (dim, size) in enumerate(zip(one.dims or (), shapes[one.name], strict=False))
        if axis and not isinstance(dim, int)
    }
    for dims in ({}, inner) if inner else ({},):
        with suppress(ConversionError, NeedsStaticShape):
            types, _ = open_inputs(source, Options(dims=dims), shapes, symbols := Symbols())
            graph, found = source.import_graph(types) if symbols.examples else (None, [])
            if graph and not any(one.severity == "error" for one in found):
                yield graph


def write_export(quantized: ExportedSource, recorder: Recorder) -> None:
    quantized.save(recorder.out / QUANTIZED_MODEL)
    recorder.keep_files(QUANTIZED_MODEL)


def export(
    job: QuantizerJob,
    quantized: ExportedSource,
    quantized_alike: Callable[[Graph], Graph | None],
    samples: Sequence[Arrays],
    noise_of: Callable[[Sequence[Arrays]], float],
) -> Sequence[Arrays]:
    """Writes the file, and returns the quantized model's results for the samples.

    If the job binds dimensions that the source leaves open, the file keeps them open, where that changes no layer.
    """
    path = job.recorder.out / QUANTIZED_MODEL
    for opened in () if job.module.is_open or job.module.seed else _open_graphs(job.source, samples[0]):
        with suppress(ConversionError, NeedsStaticShape, EngineError):
            if twin := quantized_alike(opened):
                path.write_bytes(_as_onnx(quantized.to_legal(twin)))
                results = quantized.references[0].run_all(samples)
                if noise_of(run_file(path, samples)) <= _SAME_NOISE * noise_of(results):
                    job.recorder.keep_files(QUANTIZED_MODEL)
                    return results
    write_export(quantized, job.recorder)
    return run_file(path, samples)
