"""Builds the generated C, for the DSP and for the host."""

import platform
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
    HEXAGON_SKELETON,
    HEXAGON_SKELETON_SOURCE,
)
from converters.formats.prefix import DEFAULT_PREFIX, prefixed_code, prefixed_prose

_PROGRAMS = Path(__file__).with_name("c")

# Without contraction the emulator and the host round alike, and the emulator is faster.
_COMMON = ["-std=c11", "-O2", "-g0", "-fPIC", "-ffp-contract=off", "-fno-math-errno", "-fno-stack-protector"]
_COMMON += ["-ffreestanding", "-nostdlib", "-Wall", "-Wextra"]
_WITH_RUNTIME = ["-OReleaseFast", "-fcompiler-rt", "-fPIC", "-fstrip"]
# These passes tidy scalar code. They take half of the compiler's time, and save under half a percent of packets.
_SLOW_PASSES = ["-hexagon-bit=false", "-hexagon-insert=false", "-hexagon-loop-resched=false", "-rdf-opt=false"]
_QUICKER = [word for option in (*_SLOW_PASSES, "-disable-hexagon-amodeopt") for word in ("-mllvm", option)]
# In LLVM 22 this pass drops a needed copy of a pair of vector registers that was spilled.
_SAFER = ["-mllvm", "-disable-copyprop"]
# Strength reduction gives each load of an unrolled convolution its own pointer, and spills them. Float loops need it.
# The search for repeated loads finds none in the kernels, and takes a third of their time to compile.
FOR_QUANTIZED_MODELS = ["-mllvm", "-disable-lsr", "-mllvm", "-enable-gvn-memdep=false"]
# As in the skeletons that the SDK builds: one segment of code and one of data, 4 KB pages, and the older hash table.
_FOR_THE_DSP_LOADER = ["-shared", "-Bsymbolic", "--hash-style=sysv", "--no-rosegment", "--gc-sections", "--strip-all"]
_FOR_THE_DSP_LOADER += ["-znorelro", "-zmax-page-size=4096", "-zseparate-loadable-segments", "-znognustack"]


def target_flags(arch: str) -> list[str]:
    return ["-target", "hexagon-linux-none", f"-mcpu=hexagon{arch}+hvx{arch}+hvx_length128b"]


def with_runtime(folder: Path, object_file: str, target: Sequence[str]) -> str:
    """Archives an object with zig's cached compiler runtime, which provides logf, memset and 64-bit division."""
    zig(folder, "build-lib", *target, *_WITH_RUNTIME, "--name", "whole", object_file)
    return "libwhole.a"


def _built_with_runtime(folder: Path, source: str, arch: str) -> str:
    zig(folder, "cc", *target_flags(arch), *_COMMON, *_QUICKER, "-c", source, "-o", "main.o")
    return with_runtime(folder, "main.o", target_flags(arch))


def _built_program(folder: Path, name: str, arch: str, prefix: str) -> str:
    """Compiles one of the programs that run a model under the emulator."""
    shutil.copyfile(_PROGRAMS / "system.h", folder / "system.h")
    (folder / name).write_text(prefixed_code((_PROGRAMS / name).read_text(), prefix))
    return _built_with_runtime(folder, name, arch)


def _link_program(folder: Path, program: str, name: str) -> None:
    zig(
        folder,
        "ld.lld",
        "-static",
        "--gc-sections",
        "--strip-all",
        "-u",
        "_start",
        HEXAGON_LIBRARY,
        program,
        "-o",
        name,
    )


def build_for_hexagon(
    out: Path,
    destination: Path,
    arch: str,
    flags: Sequence[str] = (),
    objects: Sequence[str] = (),
    prefix: str = DEFAULT_PREFIX,
) -> None:
    """Builds the library, and links the runner against it. Benchmarks pass other flags and objects."""
    target = target_flags(arch)
    with build_folder(out / C_SOURCE, out / C_HEADER) as folder:
        with ThreadPoolExecutor(1) as thread:
            runner = thread.submit(_built_program, folder, "runner.c", arch, prefix)
            zig(folder, "cc", *target, *_COMMON, *_QUICKER, *_SAFER, *flags, "-c", C_SOURCE, "-o", "model.o")
            zig(folder, "ar", "rcsD", HEXAGON_LIBRARY, "model.o", *objects)
        _link_program(folder, runner.result(), HEXAGON_RUNNER)
        for name in (HEXAGON_LIBRARY, HEXAGON_RUNNER):
            shutil.copy(folder / name, destination / name)


def build_skeleton(out: Path, arch: str, prefix: str) -> str:
    """Links the FastRPC skeleton from the same library and runtime as the runner, and returns its file name."""
    name, entry = prefixed_prose(HEXAGON_SKELETON, prefix), f"{prefix}_skel_handle_invoke"
    with build_folder(out / HEXAGON_SKELETON_SOURCE, out / C_HEADER, out / HEXAGON_LIBRARY) as folder:
        (folder / "exports").write_text(f"{{ global: {entry}; local: *; }};")
        inputs = ["-u", entry, HEXAGON_LIBRARY, _built_with_runtime(folder, HEXAGON_SKELETON_SOURCE, arch)]
        zig(folder, "ld.lld", *_FOR_THE_DSP_LOADER, "--version-script=exports", f"-soname={name}", *inputs, "-o", name)
        shutil.copyfile(folder / name, out / name)
    return name


@contextmanager
def built_stepper(out: Path, arch: str, prefix: str, rebuilds: bool) -> Iterator[Path]:
    """Links stepper.c with the delivered library, or with one that is built again for `arch`."""
    with build_folder(out / C_HEADER, out / HEXAGON_LIBRARY) as folder:
        if rebuilds:
            build_for_hexagon(out, folder, arch, prefix=prefix)
        _link_program(folder, _built_program(folder, "stepper.c", arch, prefix), "stepper")
        yield folder / "stepper"


@contextmanager
def host_library(out: Path) -> Iterator[Path]:
    """Builds the model for the host, with the DSP's runtime so that functions such as logf give the same bits."""
    is_mac = platform.system() == "Darwin"
    target = ["-target", "aarch64-macos" if is_mac else f"{platform.machine()}-linux-none"]
    with build_folder(out / C_SOURCE, out / C_HEADER) as folder:
        zig(folder, "cc", *target, *_COMMON, "-c", C_SOURCE, "-o", "model.o")
        if is_mac:  # zig links Mach-O itself, without lld.
            zig(folder, "build-lib", *target, *_WITH_RUNTIME, "-dynamic", "model.o", "-femit-bin=model.so")
        else:
            archive = with_runtime(folder, "model.o", target)
            zig(folder, "ld.lld", "-shared", "-Bsymbolic", "--whole-archive", archive, "-o", "model.so")
        yield folder / "model.so"
