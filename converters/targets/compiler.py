"""The interface that a target implements, to turn a module into a bundle."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Generic, Self

from converters.diagnostics import ConversionError, Diagnostic
from converters.engines.bundle import Bundle
from converters.engines.devices.benchmark import Benchmark
from converters.engines.devices.engine import Device, DeviceEngine
from converters.engines.engine import Engine
from converters.ir import Array, DType, Graph, Module, ops
from converters.ir.types import Scalar
from converters.manifest import Manifest
from converters.options import TargetOptions
from converters.passes import Pass, PassGroup, reporting, rewriting
from converters.passes.blocks import expand_blocks, has_blocks, pack_blocks, tie_embeddings
from converters.passes.constant_scatters import join_constant_scatters
from converters.passes.drop_unused_results import drop_unused_results
from converters.passes.experts import has_gathered_experts, raise_experts
from converters.passes.fold_batch_norm import fold_batch_norm
from converters.passes.fold_pixel_arithmetic import fold_pixel_arithmetic
from converters.passes.grid_samples import expand_grid_samples
from converters.passes.overflow_guards import NARROWER
from converters.passes.padding.tiers import Tiering
from converters.passes.poison import poison_of
from converters.passes.propagate_layout import propagate_layout
from converters.passes.quantized_lowering.edges import drop_float_edges
from converters.passes.quantized_lowering.fuse import decide_on_integers, fuse_quantized
from converters.passes.quantized_lowering.routes import Routing, lower_quantized
from converters.passes.quantized_lowering.sink import sink_dequantize
from converters.passes.quantized_lowering.ties import settle_ties
from converters.passes.whole_layers import raise_written_out_layers
from converters.targets.recorder import Recorder

if TYPE_CHECKING:
    from converters.formats.onnx.file import OnnxFile
    from converters.formats.tflite.file import TfliteFile

# Constant folding and the removal of dead and repeated ops need no pass: they happen whenever a graph is built.
FUSE_QUANTIZED = [
    rewriting(join_constant_scatters),
    rewriting(sink_dequantize),
    rewriting(fuse_quantized),
    rewriting(decide_on_integers),
]


SIMPLIFY = [
    rewriting(drop_unused_results),
    rewriting(raise_written_out_layers),
    rewriting(propagate_layout),
    rewriting(fold_pixel_arithmetic),
]


@dataclass(frozen=True)
class Sample:
    """A verified sample with its expected results, in the artifact's types."""

    inputs: Sequence[Array]
    expected: Sequence[Array]
    allowed: Sequence[Array]  # The error that each element of an output may have.


@dataclass(frozen=True)
class Candidate:
    """Another artifact of the same model, which replaces ours if it verifies too."""

    bundle: Bundle
    adopt: Callable[[], None]


@dataclass(frozen=True)
class Compiler(ABC, Generic[TargetOptions]):
    """A target's back end. It holds only its options, so no state carries over from one conversion to the next."""

    options: TargetOptions

    @property
    def quantized_io(self) -> bool:
        return self.options.quantized_io

    @property
    def takes_floats(self) -> bool:
        return True

    @property
    def holds_halves(self) -> bool:
        """True if the artifact holds a float32 model's tensors in float16."""
        return False

    @property
    def mixes_widths(self) -> bool:
        """True if one quantized op may have both 8-bit and 16-bit tensors."""
        return True

    @property
    def keeps_dimensions_open(self) -> bool:
        return False

    @property
    def instead_of_measuring(self) -> str | None:
        """The hint to give if the target refuses data-dependent sizes, or None if it takes them."""
        return None

    @property
    def tiering(self) -> Tiering:
        """How a graph with bounded dimensions is built at several capacities, or None if it isn't."""
        return None

    @property
    def needs_grids(self) -> bool:
        """True if the target needs quantized layers with their scales, and not as exact integer arithmetic."""
        return False

    @property
    def quick_forms(self) -> ops.QuickForms:
        """What it does with the forms of exact integer operators that are quicker, and may be a step off."""
        return "ignored"

    @property
    def keeps_blocks(self) -> bool:
        """True if block-quantized weights stay packed."""
        return False

    def poison(self, dtype: DType) -> Scalar:
        """Returns the value that fills an output of this type when a run's results are invalid."""
        return poison_of(NARROWER.get(dtype, dtype))

    def warm_up(self) -> None:
        """Starts loading the engines that the options will need, while the model is converted."""
        return

    def routing(self) -> Routing:
        """Returns the target's choices for lowering quantized ops."""
        return Routing(self.options.canonicalize_qnn)

    @property
    def element_cost(self) -> int:
        """What a layer's element adds to the target's cost if it gets wider, in multiply-adds that get wider."""
        return 16

    def simplifying_passes(self) -> list[Pass]:
        return [*SIMPLIFY, rewriting(fold_batch_norm, self.holds_halves)]

    def stages(self, imported: Graph) -> list[PassGroup]:
        """Returns the target's own passes, which run between the feature passes and `emit`."""
        blocks = (
            [rewriting(pack_blocks), rewriting(tie_embeddings)] if self.keeps_blocks else [rewriting(expand_blocks)]
        )
        may_have_blocks = has_blocks(imported) or ops.is_quantized(imported)
        experts = [rewriting(raise_experts)] * (self.keeps_blocks and has_gathered_experts(imported))
        stages = [PassGroup("simplify", [*experts, *blocks * may_have_blocks, *self.simplifying_passes()])]
        if self.quantized_io or ops.is_quantized(imported):
            # `quantize` works in float32, between casts from and to the model's own type.
            edges = reporting(drop_float_edges, through_casts=bool(self.options.quantize) or not self.takes_floats)
            fusing = [*FUSE_QUANTIZED, edges] if self.quantized_io else FUSE_QUANTIZED
            stages.append(PassGroup("fuse-quantized", fusing))
            lowering = [reporting(lower_quantized, self.routing()), rewriting(settle_ties)]
            stages.append(PassGroup("lower-quantized", lowering))
        return [*stages, PassGroup("legalize", [*self.sampling_passes(), *self.legalizing_passes()])]

    def sampling_passes(self) -> list[Pass]:
        """Returns the passes that take grid samples apart, so that the later ones see their arithmetic."""
        return [rewriting(expand_grid_samples)]

    @abstractmethod
    def legalizing_passes(self) -> list[Pass]:
        """Returns the passes that make a simplified graph legal."""

    @abstractmethod
    def emit(self, module: Module, recorder: Recorder) -> None:
        """Writes the files of a legal module, in one or more stages."""

    def check_limits(self, module: Module, recorder: Recorder) -> None:
        """Raises ConversionError if `emit` would refuse a legal module for its size. Writes no artifact."""
        return

    def emit_as_written(self, file: OnnxFile, imported: Graph, failure: ConversionError, recorder: Recorder) -> bool:
        """Lets a vendor's compiler try the source file itself, after a stage or `emit` failed. True if that worked."""
        return False

    def compare_with_tflite(self, file: TfliteFile, recorder: Recorder) -> None:
        """Lets a vendor's compiler try a TFLite source itself after `emit`, in case that is cheaper."""
        return

    def cheaper_as_written(
        self, file: OnnxFile, imported: Graph, recorder: Recorder
    ) -> AbstractContextManager[Candidate | None]:
        """Lets a vendor's compiler try an ONNX source itself after `emit`. Gives the result if that is cheaper."""
        return nullcontext()

    def for_further_chips(self) -> Mapping[str, Self]:
        """Returns, by chip, the compilers whose engines run the bundle's other binaries. Each binary is verified."""
        return {}

    def complete(self, recorder: Recorder) -> None:
        """Adds, after `emit`, the files that users get but that conversions of a model's parts don't need."""
        return

    def storage_type(self, dtype: DType) -> DType:
        """Returns the type with which the artifact declares a type of the legal graph."""
        return dtype

    @abstractmethod
    def engine(self, folder: Path, manifest: Manifest) -> Engine:
        """Returns the engine for the files that `emit` wrote, now or in an earlier release."""

    def bundle(self, folder: Path, manifest: Manifest) -> Bundle:
        return Bundle(manifest, self.engine(folder, manifest), self.poison)

    def find_unrepresentable(self, imported: Graph, inputs: Mapping[str, Array]) -> Diagnostic | None:
        """Blames the node with values that the target can't hold, if one explains a failed verification."""
        return None

    def write_sample(self, make_sample: Callable[[], Sample | None], recorder: Recorder) -> None:
        """Adds files with which a user repeats the check on a device."""
        return

    def benchmark(self, folder: Path) -> Benchmark | None:
        """Returns the program that runs the bundle on a user's device, if there is one. Raises ConversionError."""
        return None

    def device_engine(self, folder: Path, bundle: Bundle, device: Device) -> Engine | None:
        """Returns the engine that runs the bundle on a user's device, if there is one. Raises ConversionError."""
        return DeviceEngine(device, benchmark, bundle.engine) if (benchmark := self.benchmark(folder)) else None
