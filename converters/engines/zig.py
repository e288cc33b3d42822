"""Builds generated C for any processor, with the clang and lld inside the ziglang wheel."""

import ctypes
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import distribution
from pathlib import Path

from converters.engines.caches import cache_folder
from converters.engines.isolation import EngineError, describe_exit
from converters.ir import Array


def zig_cache() -> Path | None:
    """Returns the folder in which zig keeps its compiler runtime, which takes many seconds to build."""
    return Path(chosen) if (chosen := os.environ.get("ZIG_GLOBAL_CACHE_DIR")) else cache_folder("zig")


def zig(folder: Path, *arguments: str) -> None:
    program = str(distribution("ziglang").locate_file("ziglang/zig"))
    environment = os.environ | {"ZIG_LOCAL_CACHE_DIR": str(folder / "cache")}
    environment["ZIG_GLOBAL_CACHE_DIR"] = str(zig_cache() or folder / "cache")
    done = subprocess.run(
        [program, *arguments], cwd=folder, env=environment, capture_output=True, stdin=subprocess.DEVNULL, check=False
    )
    if done.returncode:
        raise EngineError(
            f"the C compiler {describe_exit(done.returncode)}: {done.stderr.decode(errors='replace')[:1500]}"
        )


@contextmanager
def build_folder(*sources: Path) -> Iterator[Path]:
    """Yields a temporary folder with copies of the sources, so that no absolute path gets into a build."""
    with tempfile.TemporaryDirectory() as name:
        for path in sources:
            shutil.copyfile(path, Path(name, path.name))
        yield Path(name)


def compiles(sources: Sequence[Path], headers: Sequence[Path]) -> bool:
    with build_folder(*sources, *headers) as folder:
        try:
            for source in sources:
                zig(folder, "cc", "-target", "aarch64-linux-gnu", "-std=c11", "-O0", "-g0", "-c", source.name)
        except EngineError:
            return False
    return True


def pointers_to(arrays: Sequence[Array]) -> "ctypes.Array[ctypes.c_void_p]":
    """Returns the array of pointers that a bundle's `model_run` takes for its inputs or its outputs."""
    return (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
