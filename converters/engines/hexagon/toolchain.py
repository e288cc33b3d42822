"""Builds the generated C, for the DSP and for the host."""

import os
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from converters.engines.zig import build_folder, zig
from converters.formats.artifacts import (
    C_HEADER,
    C_SOURCE,
    HEXAGON_LIBRARY,
    HEXAGON_RUNNER,
)

_RUNNER_SOURCE = Path(__file__).with_name("c") / "runner.c"

# Without contraction the emulator and the host round alike, and the emulator is faster.
_COMMON = ["-std=c11", "-O2", "-g0", "-fPIC", "-ffp-contract=off", "-fno-math-errno", "-fno-stack-protector"]
_COMMON += ["-ffreestanding", "-nostdlib", "-Wall", "-Wextra"]
# These passes tidy scalar code. They take half of the compiler's time, and save under half a percent of packets.
_SLOW_PASSES = ["-hexagon-bit=false", "-hexagon-insert=false", "-hexagon-loop-resched=false", "-rdf-opt=false"]
_QUICKER = [word for option in (*_SLOW_PASSES, "-disable-hexagon-amodeopt") for word in ("-mllvm", option)]
# In LLVM 22 this pass drops a needed copy of a pair of vector registers that was spilled.
_SAFER = ["-mllvm", "-disable-copyprop"]
# Strength reduction gives each load of an unrolled convolution its own pointer, and spills them. Float loops need it.
# The search for repeated loads finds none in the kernels, and takes a third of their time to compile.
FOR_QUANTIZED_MODELS = ["-mllvm", "-disable-lsr", "-mllvm", "-enable-gvn-memdep=false"]


def build_for_hexagon(
    out: Path, destination: Path, arch: str, flags: Sequence[str] = (), objects: Sequence[str] = ()
) -> None:
    """Makes the library, and the runner from that very library. Benchmarks pass other flags and objects."""
    target = ["-target", "hexagon-linux-none", f"-mcpu=hexagon{arch}+hvx{arch}+hvx_length128b"]
    with build_folder(out / C_SOURCE, out / C_HEADER, _RUNNER_SOURCE) as folder:
        with ThreadPoolExecutor(1) as thread:
            runner = thread.submit(zig, folder, "cc", *target, *_COMMON, "-c", "runner.c", "-o", "runner.o")
            zig(folder, "cc", *target, *_COMMON, *_QUICKER, *_SAFER, *flags, "-c", C_SOURCE, "-o", "model.o")
            zig(folder, "ar", "rcsD", HEXAGON_LIBRARY, "model.o", *objects)
            runner.result()
        # logf, memset and 64-bit division come from zig's compiler runtime, which it builds once and then caches.
        zig(
            folder,
            "build-exe",
            *target,
            "-OReleaseFast",
            "-fcompiler-rt",
            "-fstrip",
            "runner.o",
            HEXAGON_LIBRARY,
            "--name",
            HEXAGON_RUNNER,
        )
        for name in (HEXAGON_LIBRARY, HEXAGON_RUNNER):
            shutil.copy(folder / name, destination / name)


@contextmanager
def host_library(out: Path) -> Iterator[Path]:
    with build_folder(out / C_SOURCE, out / C_HEADER) as folder:
        zig(
            folder, "cc", "-target", f"{os.uname().machine}-linux-none", *_COMMON, "-shared", C_SOURCE, "-o", "model.so"
        )
        yield folder / "model.so"
