"""From a Hexagon bundle to an app: the real host code and the real skeleton, through the stand-in for FastRPC."""

import os
import re
import shutil
import subprocess
from importlib.metadata import distribution

import numpy as np
import pytest

import converters
from converters.engines.hexagon.toolchain import build_for_hexagon, build_skeleton
from converters.engines.isolation import EngineError
from converters.engines.zig import zig
from converters.report import Report
from tests.support.checks import assert_verified
from tests.support.models import Net, floats
from tests.support.opencl import assert_right, benchmark, build, spoil_sample
from tests.support.quantized import quantized_copy


@pytest.fixture(scope="module")
def converted(example, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    shape = converters.convert(example, "tosa", folder, verify=False).inputs[0].shape
    assert_verified(converters.convert(quantized_copy(example, shape, "qdq-int8"), "hexagon", folder))
    build(folder, "host.c")
    return folder


@pytest.fixture
def bundle(converted, tmp_path):
    return shutil.copytree(converted, tmp_path / "bundle")


def test_memory_is_mapped_once_power_is_voted_for_and_four_threads_run(bundle, fastrpc):
    assert_right(done := benchmark(bundle, runs=3, **fastrpc, FASTRPC_LOG=str(bundle / "log")))
    assert re.search(r"Hexagon v73: ready in .* 4 threads\n", done.stdout)
    steps = [kernel.name for kernel in Report.load(bundle).kernels]
    assert re.findall(r"ms  (step\w+)", done.stdout) == steps
    log = (bundle / "log").read_text()
    assert (log.count("mapped"), log.count("thread"), log.count("freed")) == (4, 4, 4)
    assert re.findall(r"copied (\d+)", log) == ["16", "12"]  # The request to load, and its answer.
    for line in "hvx power 1", "client class 4", "core corner 255", "bus corner 255", "votes dropped", "in use 0":
        assert line in log
    assert "latency 100" in log


def test_a_driver_that_maps_nothing_for_good_gets_the_memory_with_each_call(bundle, fastrpc):
    assert_right(benchmark(bundle, runs=2, **fastrpc, FASTRPC_NO_MMAP="1", FASTRPC_LOG=str(bundle / "log")))
    log = (bundle / "log").read_text()
    assert "mapped" not in log and re.findall(r"copied (\d+)", log) == ["16", "12"]


def test_a_search_path_that_the_app_has_set_is_extended(bundle, fastrpc):
    assert_right(benchmark(bundle, **fastrpc, DSP_LIBRARY_PATH="/other"))


def test_errors_are_returned_with_their_cause(bundle, fastrpc, example, tmp_path):
    def error(**environment):
        done = benchmark(bundle, **fastrpc | environment)
        assert done.returncode == 1
        return done.stderr

    assert "libcdsprpc.so was not found" in error(LD_LIBRARY_PATH="")
    assert "built for v68, and this DSP is older: convert it with arch=v66" in error(FASTRPC_ARCH="66")
    weights = (bundle / "weights.bin").read_bytes()
    (bundle / "weights.bin").write_bytes(weights + b"!")
    assert f"weights.bin has {len(weights) + 1} bytes, not {len(weights)}" in error()
    (bundle / "weights.bin").write_bytes(bytes([weights[0] ^ 1]) + weights[1:])
    assert "does not belong to this code" in error()
    (bundle / "weights.bin").write_bytes(weights)
    converters.convert(example, "hexagon", tmp_path / "other", verify=False)
    shutil.copy(tmp_path / "other/libmodel_skel.so", bundle)
    assert "is for another model" in error()
    (bundle / "libmodel_skel.so").unlink()
    assert "did not load libmodel_skel.so" in error()


def test_the_benchmark_finds_wrong_outputs(bundle, fastrpc):
    spoil_sample(bundle)
    done = benchmark(bundle, **fastrpc)
    assert (done.returncode, "output 0: WRONG" in done.stdout) == (3, True)


APP = """
#include <stdlib.h>
#include <string.h>
int main(int count, char **arguments) {
    static char input[MODEL_INPUT_0_BYTES], copied[MODEL_OUTPUT_0_BYTES];
    if (run_once(arguments[count - 1], NULL, NULL) != MODEL_HOST_BAD_ARGUMENT) return 2;
    if (run_once(arguments[count - 1], (const void *[]){input}, (void *[]){copied})) return 3;
    for (int threads = 1; threads <= 8; threads += 7) {
        const model_host_config config = {.folder = arguments[count - 1], .threads = threads};
        model_host *self;
        if (model_host_create(&config, &self, NULL) || model_host_threads(self) != threads) return 4;
        void *in = memset(model_host_input(self, 0), 0, sizeof input), *out = model_host_output(self, 0);
        if (model_host_run(self, (const void *[]){in}, &out, NULL) || memcmp(out, copied, sizeof copied)) return 5;
        model_host_destroy(self);
    }
    /* Another runtime's skeleton must still be found. */
    if (getenv("DSP_LIBRARY_PATH") || !strstr(getenv("ADSP_LIBRARY_PATH"), ";/other")) return 6;
    fwrite(copied, 1, sizeof copied, stdout);
}
"""


def test_a_cmake_project_takes_the_bundle_as_its_guide_says(bundle, fastrpc, tmp_path):
    guide = (bundle / "HEXAGON.md").read_text()
    cmake, c = (re.search(rf"```{language}\n(.*?)```", guide, re.DOTALL)[1] for language in ("cmake", "c"))
    (tmp_path / "main.c").write_text(c + APP)
    header = "cmake_minimum_required(VERSION 3.16)\nproject(app C)\nadd_executable(your_library main.c)\n"
    (tmp_path / "CMakeLists.txt").write_text(header + cmake.replace("path/to/this/folder", str(bundle)))
    for command in ["cmake", "-B", "build", "-DANDROID=ON"], ["cmake", "--build", "build"]:
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    program, environment = tmp_path / "build/your_library", os.environ | fastrpc | {"ADSP_LIBRARY_PATH": "/other"}
    segments = subprocess.check_output(["readelf", "-lW", program], text=True)
    assert set(re.findall(r"LOAD .* (\w+)\n", segments)) == {"0x4000"}
    done = subprocess.run([program, bundle], env=environment, capture_output=True)
    (info,) = Report.load(bundle).inputs
    (expected,) = converters.run(bundle, {info.name: np.zeros(info.shape, np.float32)}).values()
    assert (done.returncode, done.stdout) == (0, expected.tobytes())


@pytest.mark.extended
def test_without_optimization_the_model_fits_the_stack_of_a_fastrpc_thread(bundle, fastrpc):
    skeleton = bundle / "skeleton.c"
    skeleton.write_text(skeleton.read_text().replace("STACK_BYTES (64 << 10)", "STACK_BYTES (16 << 10)"))
    build_for_hexagon(bundle, bundle, "v68", ["-O0", "-fno-sanitize=undefined", "-Werror"])
    build_skeleton(bundle, "v68", "model")
    assert_right(benchmark(bundle, **fastrpc))

    build_for_hexagon(bundle, bundle, "v68", ["-O0", "-fno-sanitize=undefined", "-D__OPTIMIZE__"])  # Unguarded.
    build_skeleton(bundle, "v68", "model")
    assert "the call to the DSP failed" in benchmark(bundle, **fastrpc).stderr


@pytest.mark.extended
def test_vectorizing_brings_no_qfloat_and_fast_math_is_refused(tmp_path):
    net = Net()
    x = net.feed(floats(8, 256))
    converters.convert(net.save(tmp_path / "m.onnx", net.Mul(net.Add(x, x), x)), "hexagon", tmp_path, verify=False)

    def has_qfloat(*flags):
        headers = f"-I{distribution('ziglang').locate_file('ziglang/lib/include')}"
        sdk = ["-target", "hexagon-unknown-elf", "-mv73", "-mhvx", "-mhvx-length=128B", "-O2", "-fvectorize"]
        zig(tmp_path, "clang", *sdk, "-ffreestanding", headers, *flags, "-S", "model.c", "-o", "model.s")
        return "qf32" in (tmp_path / "model.s").read_text()

    assert not has_qfloat()
    with pytest.raises(EngineError, match="without -ffast-math"):
        has_qfloat("-ffast-math")
    (tmp_path / "model.c").write_text((tmp_path / "model.c").read_text().replace("__HVX_ARCH__ >= 68", "0"))
    assert has_qfloat()
