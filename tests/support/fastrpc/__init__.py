"""A stand-in for FastRPC's transport and the DSP's firmware: real host code reaches a real skeleton under QEMU.

It implements libcdsprpc.so, and the firmware's threads and power votes. Its threads take turns, and it has no caches.
It follows remote.h and mod_table.c of https://github.com/qualcomm/fastrpc. With a few more C functions exported, it
runs that repository's `calculator` and `multithreading` examples, from their Arm libraries to their v68 skeletons. That
repository's `hap_example` sets the bus clock's vote at the same offsets as our skeleton. The firmware's other struct
layouts follow open-source programs that use them.
"""

import shlex
import subprocess
from pathlib import Path

from converters.engines.hexagon.emulator import emulator
from converters.engines.hexagon.toolchain import target_flags, with_runtime
from converters.engines.zig import zig
from tests.support.hexagon import STRICT

HERE = Path(__file__).parent


def build_stand_in(folder):
    """Gives the environment in which a program finds it."""
    target = target_flags("v66")
    zig(
        folder,
        "cc",
        *target,
        *STRICT,
        "-O1",
        "-g0",
        "-ffreestanding",
        "-fno-stack-protector",
        "-c",
        str(HERE / "dsp.c"),
        "-o",
        "dsp.o",
    )
    zig(folder, "ld.lld", "-u", "_start", with_runtime(folder, "dsp.o", target_flags("v66")), "-o", "dsp")
    command = ["gcc", *STRICT, "-shared", "-fPIC", HERE / "libcdsprpc.c", "-o", "libcdsprpc.so"]
    subprocess.run(command, cwd=folder, check=True)
    return {"LD_LIBRARY_PATH": str(folder), "FASTRPC_DSP": shlex.join(["exec", *emulator()[0], str(folder / "dsp")])}
