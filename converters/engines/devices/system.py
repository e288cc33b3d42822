"""Detects a device's operating system and processor, and builds programs for it."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from converters.engines.devices.benchmark import Benchmark
from converters.engines.devices.connection import DeviceConnection, output_tail, unavailable
from converters.engines.isolation import EngineError
from converters.engines.zig import build_folder, zig
from converters.formats.artifacts import BENCHMARK

_OLDEST_ANDROID, _OLDEST_GLIBC = 24, "2.27"
_ANDROID_TRIPLES = {
    "arm64-v8a": "aarch64-linux-android",
    "armeabi-v7a": "armv7a-linux-androideabi",
    "x86_64": "x86_64-linux-android",
}
_LINUX_TRIPLES = {"aarch64": "aarch64-linux-gnu", "armv7l": "arm-linux-gnueabihf", "x86_64": "x86_64-linux-gnu"}
_QUESTIONS = {
    "abi": "getprop ro.product.cpu.abi",
    "product": "getprop ro.product.model",
    "chip": "getprop ro.soc.model",
    "machine": "uname -m",
    "host": "uname -n",
    "board": "tr -d '\\0' < /proc/device-tree/model",
    "soc": "cat /sys/devices/soc0/machine",
}


def find_ndk_compiler() -> Path | None:
    """Returns the clang of the NDK that the environment names, or else of the SDK's newest NDK."""
    named = [Path(os.environ[x]) for x in ("ANDROID_NDK_HOME", "ANDROID_NDK_ROOT", "ANDROID_NDK") if os.environ.get(x)]
    sdks = [Path(os.environ[x]) for x in ("ANDROID_HOME", "ANDROID_SDK_ROOT") if os.environ.get(x)]
    in_sdks = sorted((ndk for sdk in sdks for ndk in sdk.glob("ndk/*")), key=lambda ndk: ndk.name, reverse=True)
    return next((clang for ndk in named + in_sdks for clang in ndk.glob("toolchains/llvm/prebuilt/*/bin/clang")), None)


@dataclass(frozen=True)
class System:
    name: str
    is_android: bool
    triple: str
    chip: str = ""  # As Qualcomm names it, if the system says.

    @classmethod
    def behind(cls, connection: DeviceConnection) -> "System":
        """Queries the device. The kind of connection doesn't tell, since Linux boards run adbd too."""
        script = "; ".join(f'echo "{name}=$( ({question}) 2>/dev/null)"' for name, question in _QUESTIONS.items())
        found = dict.fromkeys(_QUESTIONS, "") | dict(re.findall(r"^(\w+)=([^\r\n]*)", connection.answer(script), re.M))
        if is_android := bool(found["abi"]):
            processor, triples, name, detail = found["abi"], _ANDROID_TRIPLES, found["product"], found["chip"]
        else:
            processor, triples, name, detail = found["machine"], _LINUX_TRIPLES, found["host"], found["board"]
        if processor not in triples:
            hint = f"Known: {', '.join(triples)}. Build the bundle's benchmark with CMake instead."
            raise unavailable(f'There is no compiler for the processor "{processor}".', hint)
        label = f"{name} ({detail})" if detail else name or processor
        return cls(label[:200], is_android, triples[processor], (found["chip"] or found["soc"]).upper())

    @property
    def temporary_folders(self) -> list[str]:
        """The folders to try in order, as shell words. /tmp follows TMPDIR, which adbd sets to Android's folder."""
        return ["/data/local/tmp"] if self.is_android else ['"${TMPDIR:-/tmp}"', "/tmp"]

    def build(self, benchmark: Benchmark, program: Path) -> None:
        """Raises EngineError if the bundle's code doesn't compile."""
        sources = [BENCHMARK, *(path.name for path in benchmark.sources)]
        arguments = ["-std=c11", "-O2", "-g0", *sources, "-lm", "-ldl", "-o", str(program)]
        with build_folder(*benchmark.sources, *benchmark.headers) as folder:
            (folder / BENCHMARK).write_text(benchmark.text)
            if self.is_android:
                self._build_with_ndk(folder, arguments)
            else:
                zig(folder, "cc", "-target", f"{self.triple}.{_OLDEST_GLIBC}", *arguments)

    def _build_with_ndk(self, folder: Path, arguments: list[str]) -> None:
        if (clang := find_ndk_compiler()) is None:
            hint = "Set ANDROID_NDK_HOME to an NDK's folder, or ANDROID_HOME to an SDK that has one."
            raise unavailable(f"{self.name} runs Android, and no NDK was found to build for it.", hint)
        command = [str(clang.absolute()), f"--target={self.triple}{_OLDEST_ANDROID}", *arguments]
        command.append("-Wl,-z,max-page-size=16384")  # Newer phones have 16 KB pages.
        done = subprocess.run(command, cwd=folder, capture_output=True, stdin=subprocess.DEVNULL, check=False)
        if done.returncode:
            raise EngineError(f"the NDK's compiler failed: {output_tail(done)}")
