"""What a target implements: the way from a graph to a bundle."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Generic

from converters.diagnostics import Diagnostic
from converters.engines.bundle import Bundle
from converters.engines.devices.benchmark import Benchmark
from converters.engines.engine import Engine
from converters.ir import Array, DType, Graph, Module, ops
from converters.ir.types import Scalar
from converters.manifest import Manifest
from converters.options import TargetOptions
from converters.passes import Pass, PassGroup, reporting, rewriting
from converters.passes.blocks import expand_blocks, has_blocks, pack_blocks, tie_embeddings
from converters.passes.drop_unused_results import drop_unused_results
from converters.passes.fold_batch_norm import fold_batch_norm
from converters.passes.overflow_guards import NARROWER
from converters.passes.poison import poison_of
from converters.passes.propagate_layout import propagate_layout
from converters.passes.quantized_lowering.edges import drop_float_edges
from converters.passes.quantized_lowering.fuse import decide_on_integers, fuse_quantized
from converters.passes.quantized_lowering.routes import Routing, lower_quantized
from converters.passes.quantized_lowering.sink import sink_dequantize
from converters.passes.quantized_lowering.ties import settle_ties
from converters.targets.recorder import Recorder

if TYPE_CHECKING:
    from converters.formats.onnx.file import OnnxFile

# Constant folding and the removal of dead and repeated ops need no pass: they happen whenever a graph is built.
SIMPLIFY = [rewriting(drop_unused_results), rewriting(propagate_layout), rewriting(fold_batch_norm)]
FUSE_QUANTIZED = [rewriting(sink_dequantize), rewriting(fuse_quantized), rewriting(decide_on_integers)]


@dataclass(frozen=True)
class Sample:
    """What verification ran, in the artifact's types."""

    inputs: Sequence[Array]
    expected: Sequence[Array]
    allowed: Sequence[Array]  # The error that each element of an output may have.


@dataclass(frozen=True)
class Compiler(ABC, Generic[TargetOptions]):
    """It holds its options and nothing else, so one conversion can't leave anything behind for the next."""

    options: TargetOptions

    @property
    def quantized_io(self) -> bool:
        return self.options.quantized_io

    @property
    def takes_floats(self) -> bool:
        return True

    @property
    def mixes_widths(self) -> bool:
        """Whether one quantized op may have tensors of 8 bits and of 16."""
        return True

    @property
    def keeps_dimensions_open(self) -> bool:
        return False

    @property
    def instead_of_measuring(self) -> str | None:
        """What to do, if it takes no size that the data decides."""
        return None

    @property
    def runs_in_tiers(self) -> bool:
        """Whether a graph with bounded dimensions is built at several capacities."""
        return False

    @property
    def needs_grids(self) -> bool:
        """Whether it takes quantized layers only by their scales, and not as exact integer arithmetic."""
        return False

    @property
    def keeps_blocks(self) -> bool:
        """Whether weights that are quantized in blocks stay packed."""
        return False

    def poison(self, dtype: DType) -> Scalar:
        """Returns what an output of this type is filled with when a run's results do not hold."""
        return poison_of(NARROWER.get(dtype, dtype))

    def warm_up(self) -> None:
        """Starts loading the engines that the options will need, while the model is converted."""
        return

    def routing(self) -> Routing:
        """How quantized ops are lowered."""
        return Routing(self.options.canonicalize_qnn)

    def stages(self, imported: Graph) -> list[PassGroup]:
        """Everything between the import and `emit`."""
        blocks = (
            [rewriting(pack_blocks), rewriting(tie_embeddings)] if self.keeps_blocks else [rewriting(expand_blocks)]
        )
        may_have_blocks = has_blocks(imported) or ops.is_quantized(imported)
        stages = [PassGroup("simplify", [*blocks, *SIMPLIFY] if may_have_blocks else SIMPLIFY)]
        if self.quantized_io or ops.is_quantized(imported):
            # `quantize` works in float32, between casts from and to the model's own type.
            edges = reporting(drop_float_edges, through_casts=bool(self.options.quantize) or not self.takes_floats)
            fusing = [*FUSE_QUANTIZED, edges] if self.quantized_io else FUSE_QUANTIZED
            stages.append(PassGroup("fuse-quantized", fusing))
            lowering = [reporting(lower_quantized, self.routing()), rewriting(settle_ties)]
            stages.append(PassGroup("lower-quantized", lowering))
        return [*stages, PassGroup("legalize", self.legalizing_passes())]

    @abstractmethod
    def legalizing_passes(self) -> list[Pass]:
        """What makes a simplified graph legal."""

    @abstractmethod
    def emit(self, module: Module, recorder: Recorder) -> None:
        """Writes the files of a legal module, in one or more stages."""

    def check_limits(self, module: Module, recorder: Recorder) -> None:
        """Raises ConversionError if `emit` would refuse a legal module for its size. Writes no artifact."""
        return

    def emit_as_written(self, file: OnnxFile, imported: Graph, recorder: Recorder) -> bool:
        """After the stages or `emit` failed: whether a vendor's compiler made the bundle from the source itself."""
        return False

    def complete(self, recorder: Recorder) -> None:
        """After `emit`: adds what users get, but what the conversions of a model's parts can do without."""
        return

    def storage_type(self, dtype: DType) -> DType:
        """How the artifact declares a type of the legal graph."""
        return dtype

    @abstractmethod
    def engine(self, folder: Path, manifest: Manifest) -> Engine:
        """For the files that `emit` wrote, now or in an earlier release."""

    def bundle(self, folder: Path, manifest: Manifest) -> Bundle:
        return Bundle(manifest, self.engine(folder, manifest), self.poison)

    def find_unrepresentable(self, imported: Graph, inputs: Mapping[str, Array]) -> Diagnostic | None:
        """After a failed verification: the node with values that the target can't hold, if there is one."""
        return None

    def write_sample(self, make_sample: Callable[[], Sample | None], recorder: Recorder) -> None:
        """Adds files with which a user repeats the check on a device."""
        return

    def benchmark(self, folder: Path) -> Benchmark | None:
        """What runs the bundle on a user's device, if anything does. Raises ConversionError."""
        return None
