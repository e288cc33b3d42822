"""Runs a Hexagon bundle that is too large to emulate whole.

Its plain C path runs on this machine. Verification also emulates a part of each step of its DSP code.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from converters.engines.engine import Engine, Run, Tensors
from converters.engines.hexagon.emulator import OLDEST_ARCH, emulator
from converters.engines.hexagon.host_build import HostBuild
from converters.engines.hexagon.spot_checks import run_with_spot_checks
from converters.engines.hexagon.toolchain import built_stepper, host_library
from converters.engines.isolation import EngineUnavailable, engine_process
from converters.engines.sessions import kept_open
from converters.formats.artifacts import C_HEADER, C_SOURCE, HEXAGON_LIBRARY, WEIGHTS
from converters.ir import TensorType
from converters.manifest import KernelInfo


@dataclass(frozen=True)
class HostEngine(Engine):
    folder: Path
    arch: str
    prefix: str
    kernels: Sequence[KernelInfo]
    budget_seconds: float  # The time that the emulator may take.

    @property
    def is_bit_exact(self) -> bool:
        return True

    @property
    def files(self) -> Collection[str]:
        return C_SOURCE, C_HEADER, HEXAGON_LIBRARY, WEIGHTS

    def describe(self) -> str:
        return "the host build of model.c"

    def run(self, samples: Sequence[Tensors], outputs: Sequence[TensorType]) -> Run:
        with self.session(outputs) as call:
            return Run(list(map(call, samples)), self.describe())

    def run_for_verdict(self, samples: Sequence[Tensors], outputs: Sequence[TensorType]) -> Run:
        command, version = emulator()
        if "_run_part(" not in (self.folder / C_HEADER).read_text():
            reason = "the model is too large to emulate whole, and this bundle can't run a part of a step"
            raise EngineUnavailable(reason, "Convert the model again.")
        with host_library(self.folder) as library:
            for arch in (self.arch, OLDEST_ARCH):
                with built_stepper(self.folder, arch, self.prefix, rebuilds=arch != self.arch) as stepper:
                    bundle = library, self.folder, self.prefix, self.kernels
                    checked = engine_process(
                        run_with_spot_checks, *bundle, [*command, stepper], self.budget_seconds, samples, outputs
                    )
                if checked:
                    build = f"the {arch} library" if arch == self.arch else f"a {arch} build of model.c"
                    engine = f"{self.describe()}, with a part of each step of {build} under qemu-hexagon {version}"
                    return Run(checked[0], engine, checked[1])
        raise EngineUnavailable("qemu-hexagon does not know the model's instructions", "Install a newer qemu-user.")

    @contextmanager
    def session(self, outputs: Sequence[TensorType]) -> Iterator[Callable[[Tensors], Tensors]]:
        with (
            host_library(self.folder) as library,
            kept_open(engine_process, _loaded, library, self.folder, self.prefix, outputs) as remote,
        ):
            yield lambda inputs: remote(HostBuild.run, inputs)


def _loaded(
    library: Path, folder: Path, prefix: str, outputs: Sequence[TensorType]
) -> AbstractContextManager[HostBuild]:
    return nullcontext(HostBuild(library, folder, prefix, outputs))
