"""zig builds for macOS on any system, so the library can be inspected here, though not loaded."""

import platform
import struct

import pytest

import converters
from converters.engines.hexagon.toolchain import host_library

MACH_O_64, CPU_ARM64, DYNAMIC_LIBRARY = 0xFEEDFACF, 0x0100000C, 6


@pytest.mark.extended
def test_the_host_build_is_a_library_for_apple_silicon(tmp_path, example, monkeypatch):
    converters.convert(example, "hexagon", tmp_path, verify=False)
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    with host_library(tmp_path) as library:
        built = library.read_bytes()
    assert struct.unpack_from("<II4xI", built) == (MACH_O_64, CPU_ARM64, DYNAMIC_LIBRARY)
    assert b"_model_run_step\0" in built
