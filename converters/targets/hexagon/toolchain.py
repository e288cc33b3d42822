"""Builds the generated C with the clang and lld inside the ziglang wheel."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import distribution
from pathlib import Path

from converters.isolation import EngineError, describe_exit
from converters.targets.hexagon import HEADER, LIBRARY, RUNNER, SOURCE
from converters.targets.hexagon.source import FIXED_CODE

# Without contraction the emulator and the host round alike, and the emulator is faster.
_COMMON = ["-std=c11", "-O2", "-g0", "-fPIC", "-ffp-contract=off", "-fno-math-errno", "-fno-stack-protector"]
_COMMON += ["-ffreestanding", "-nostdlib", "-Wall", "-Wextra"]


def zig(folder: Path, *arguments: str) -> None:
    program = str(distribution("ziglang").locate_file("ziglang/zig"))
    environment = os.environ | {"ZIG_LOCAL_CACHE_DIR": str(folder / "cache")}
    if not os.access(os.environ.get("XDG_CACHE_HOME") or os.environ.get("HOME", ""), os.W_OK):
        environment.setdefault("ZIG_GLOBAL_CACHE_DIR", str(folder / "cache"))  # Slower, but it works.
    done = subprocess.run(
        [program, *arguments], cwd=folder, env=environment, capture_output=True, stdin=subprocess.DEVNULL, check=False
    )
    if done.returncode:
        raise EngineError(
            f"the C compiler {describe_exit(done.returncode)}: {done.stderr.decode(errors='replace')[:1500]}"
        )


@contextmanager
def _copy_of_source(out: Path) -> Iterator[Path]:
    """Builds use relative names in a folder of their own, so no path gets into an artifact or a command."""
    with tempfile.TemporaryDirectory() as name:
        for path in (out / SOURCE, out / HEADER, FIXED_CODE / "runner.c"):
            shutil.copyfile(path, Path(name, path.name))
        yield Path(name)


def build_for_hexagon(
    out: Path, destination: Path, arch: str, flags: Sequence[str] = (), objects: Sequence[str] = ()
) -> None:
    """Makes the library, and the runner from that very library. Benchmarks pass other flags and objects."""
    target = ["-target", "hexagon-linux-none", f"-mcpu=hexagon{arch}+hvx{arch}+hvx_length128b"]
    with _copy_of_source(out) as folder:
        zig(folder, "cc", *target, *_COMMON, *flags, "-c", SOURCE, "-o", "model.o")
        zig(folder, "ar", "rcsD", LIBRARY, "model.o", *objects)
        zig(folder, "cc", *target, *_COMMON, "-c", "runner.c", "-o", "runner.o")
        # expf, memset and 64-bit division come from zig's compiler runtime, which it builds once and then caches.
        zig(
            folder,
            "build-exe",
            *target,
            "-OReleaseFast",
            "-fcompiler-rt",
            "-fstrip",
            "runner.o",
            LIBRARY,
            "--name",
            RUNNER,
        )
        for name in (LIBRARY, RUNNER):
            shutil.copy(folder / name, destination / name)


@contextmanager
def host_library(out: Path) -> Iterator[Path]:
    with _copy_of_source(out) as folder:
        zig(folder, "cc", "-target", f"{os.uname().machine}-linux-none", *_COMMON, "-shared", SOURCE, "-o", "model.so")
        yield folder / "model.so"
