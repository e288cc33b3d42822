"""Runs a StableHLO bundle on XLA."""

import io
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from converters.diagnostics import Code, ConversionError, error
from converters.engines.engine import Engine, Run, Tensors
from converters.engines.isolation import EngineError, auxiliary_process, engine_process
from converters.engines.stablehlo.module import opened
from converters.engines.stablehlo.portable import check_same_program
from converters.engines.stablehlo.xla import run_module, xla_name
from converters.formats.artifacts import STABLEHLO_PORTABLE, STABLEHLO_TEXT, WEIGHTS, WEIGHTS_INDEX
from converters.ir import Array, TensorType

BROKEN_CONSTRAINT = "The input shapes break the constraint"  # How the message of a shape assertion starts.


@dataclass(frozen=True)
class StablehloEngine(Engine):
    folder: Path
    version: str
    quantized_types: bool
    dynamic: bool
    is_quantized: bool = False  # XLA has no fast integer products on a CPU.

    @property
    def files(self) -> Sequence[str]:
        return STABLEHLO_TEXT, STABLEHLO_PORTABLE, WEIGHTS, WEIGHTS_INDEX

    def describe(self) -> str:
        return f"{xla_name()}, after stablehlo-legalize-quant-to-math" if self.quantized_types else xla_name()

    def validate(self) -> None:
        auxiliary_process(
            check_same_program, self.folder / STABLEHLO_TEXT, self.folder / STABLEHLO_PORTABLE, self.version
        )

    def seconds_per_sample(self, work: int) -> float:
        return work / (1e9 if self.is_quantized else 1e10)

    def run(self, samples: Sequence[Tensors], outputs: Sequence[TensorType]) -> Run:
        try:
            results = engine_process(
                _run, self.folder / STABLEHLO_PORTABLE, samples, self.quantized_types, self.dynamic
            )
        except EngineError as failure:
            if broken := re.search(f"{BROKEN_CONSTRAINT} .*?\\.(?= |$)", str(failure)):
                hint = "The report's `constraints` lists what the artifact needs of its dimensions."
                raise ConversionError(error(Code.INVALID_INPUTS, broken[0], hint)) from None
            raise
        for result, stated in zip(results[0], outputs, strict=True):
            if result.dtype != stated.dtype or not (self.dynamic or result.shape == stated.shape):
                raise EngineError("the artifact's results do not have the types in its manifest")
        return Run(results, self.describe())


def _run(portable: Path, samples: Sequence[Tensors], quantized_types: bool, dynamic: bool) -> list[list[Array]]:
    from jaxlib.mlir.dialects import stablehlo

    read = _without_quantized_types if quantized_types else stablehlo.deserialize_portable_artifact_str
    module = read(portable.read_bytes())
    results = []
    for _, group in itertools.groupby(samples, lambda inputs: [x.shape for x in inputs]):
        alike = list(group)
        results += run_module(_with_static_shapes(module, alike[0]) if dynamic and alike[0] else module, alike)
    return results


def _with_static_shapes(data: bytes, inputs: Sequence[Array]) -> bytes:
    """Specializes a module to the inputs' shapes, since XLA takes only static ones."""
    shapes = [x.shape for x in inputs]
    try:
        with opened(data) as module:
            module.specialize(shapes, keep_locations=False)
            return module.bytecode()
    except Exception:  # An op may object to the sizes before the assertion that says why is looked at.
        with opened(data) as module:
            module.keep_only_assertions()
            module.specialize(shapes, keep_locations=False)
        raise


def _without_quantized_types(portable: bytes) -> bytes:
    """Lowers quantized types with StableHLO's own pass, since XLA refuses them."""
    from jaxlib.mlir import ir, passmanager
    from jaxlib.mlir.dialects import stablehlo

    with ir.Context() as context:
        stablehlo.register_dialect(context)
        stablehlo.register_stablehlo_passes()
        module = stablehlo.deserialize_portable_artifact(context, portable)
        passmanager.PassManager.parse("builtin.module(func.func(stablehlo-legalize-quant-to-math))").run(
            module.operation
        )
        module.operation.write_bytecode(buffer := io.BytesIO())
    return buffer.getvalue()
