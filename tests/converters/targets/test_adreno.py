"""The Adreno bundle as a developer meets it: legal kernels, the host code, its build, and the benchmark."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import converters
from converters.engines.isolation import EngineError
from converters.engines.opencl import check_without_double, find_clang
from converters.engines.zig import zig
from tests.support.checks import assert_like_runtime, assert_verified, codes
from tests.support.marks import extended
from tests.support.models import Net, floats, integers
from tests.support.opencl import STRICT, assert_right, benchmark, build, bundle, spoil_sample, under_oclgrind
from tests.support.quantized import grid
from tests.support.servers import lowerdeck


@pytest.fixture(scope="module")
def converted(example, tmp_path_factory):
    report = converters.convert(example, "adreno", folder := tmp_path_factory.mktemp("bundle"))
    assert_verified(report)
    assert "checked by clang without doubles" in report.verification.engine
    build(folder)
    return folder


@pytest.fixture
def built(converted, tmp_path):
    return shutil.copytree(converted, tmp_path / "bundle")


def test_float64_is_narrowed_with_a_warning_and_no_double_is_left(tmp_path):
    net = Net()
    x = net.feed(np.abs(floats(3, 40, dtype=np.float64)))
    y = net.CumSum(net.Pow(net.Softmax(net.Mul(x, np.float64(0.1))), np.float64(1.7)), np.int32(1))
    report = bundle(net, [y, *net.TopK(x, [3], outputs=2)], tmp_path)
    assert codes(report, "warning") == ["narrowed_type"]
    assert "double" not in (tmp_path / "kernels.cl").read_text()


@pytest.mark.parametrize("fault", ["double x = 1;", "float x = 0.1;", "float x = max(1, 2.0f);"])
def test_the_check_rejects_doubles_and_ambiguous_calls(built, fault):
    with (built / "kernels.cl").open("a") as kernels:
        kernels.write(f"kernel void extra(global float *out) {{ {fault} *out = x; }}\n")
    with pytest.raises(EngineError, match="not OpenCL C without doubles"):
        check_without_double(find_clang(), built, "1.2")


@pytest.mark.extended
def test_ceil_log2_is_exact_around_every_power_of_two(tmp_path):
    """The one kernel of a bitwise not is made to call it, on the device."""
    lengths = np.array(sorted({2**power + off for power in range(32) for off in (-1, 0, 1)} | {2**32 - 1}), np.uint32)
    net = Net()
    model = net.save(tmp_path / "model.onnx", net.BitwiseNot(net.feed(lengths)))
    assert converters.convert(model, "adreno", tmp_path, verify=False).status == "succeeded"
    text, count = re.subn(r"= not_u32\(", "= ceil_log2(", (tmp_path / "kernels.cl").read_text())
    (tmp_path / "kernels.cl").write_text(text)
    (rounds,) = converters.run(tmp_path, net.feeds).values()
    assert count == 1
    assert rounds.tolist() == [next(r for r in range(33) if 2**r >= n) for n in lengths.tolist()]


@pytest.mark.parametrize("mask_is_an_input", [False, extended(True)])
def test_masks_that_overflow_half_give_no_nan(mask_is_an_input):
    net, keep = Net(), np.array([[1, 1, 0, 0, 1, 0], [0] * 6], np.float32)[:, None]  # One row is masked whole.
    lowest = np.finfo(np.float32).min
    mask = (
        net.feed((1 - keep) * lowest) if mask_is_an_input else net.Mul(net.Sub(np.float32(1), net.feed(keep)), lowest)
    )
    scores = net.MatMul(net.feed(floats(2, 6, 8)), floats(8, 6))
    stored = np.where(floats(70, 6, 1, 1, 10) > 0, lowest, np.float32(0))[..., 0, 0, :].transpose(0, 2, 1)
    other = net.Softmax(net.Add(net.MatMul(net.feed(floats(70, 10, 8)), floats(8, 6)), stored))
    assert_like_runtime(net, [net.Softmax(net.Add(scores, mask)), other], "adreno", 1e-2, precision="fp16")


@pytest.mark.extended
def test_fp16_keeps_whole_numbers_that_pass_through_floats():
    net = Net()
    ids = net.Cast(net.feed(np.int32([[2049, 30_001, 70_003, 5]])), to=1)
    assert_like_runtime(net, net.Cast(net.Sub(ids, net.Transpose(ids)), to=6), "adreno", precision="fp16")


def test_fp16_halves_weights_and_traffic(depthwise_network, tmp_path):
    whole, half = (
        converters.convert(
            depthwise_network, "adreno", tmp_path / precision, precision=precision, verify=False
        ).device_use
        for precision in ("fp32", "fp16")
    )
    assert half.launches == whole.launches
    assert half.bytes_moved < 0.56 * whole.bytes_moved and half.peak_memory_bytes < 0.6 * whole.peak_memory_bytes


def test_the_report_counts_launches_bytes_and_memory(tmp_path):
    net = Net()
    rows = net.Gather(floats(1000, 8), net.feed(np.array([3, -1], np.int32)))
    use = bundle(net, net.Relu(rows), tmp_path).device_use
    assert (use.launches, use.bytes_moved, use.peak_memory_bytes) == (1, 8 + 64 + 64, 8 + 32_000 + 64)


@pytest.mark.parametrize("canonicalize", [extended(True), False])
@pytest.mark.parametrize("activations_too", [True, extended(False)])
def test_quantized_weights_stay_in_8_bits_on_the_device(activations_too, canonicalize, tmp_path):
    net = Net()

    def rounded(x):
        return net.DequantizeLinear(net.QuantizeLinear(x, *grid(0.05, 3)), *grid(0.05, 3)) if activations_too else x

    scales = np.linspace(1e-4, 5e-4, 128, dtype=np.float32)
    filters = net.DequantizeLinear(integers(np.int8, 128, 64, 3, 3), scales, axis=0)
    y = net.Flatten(rounded(net.Conv(rounded(net.feed(floats(1, 64, 4, 4))), filters)))
    matrix = net.DequantizeLinear(integers(np.int8, 128, 512), scales, axis=0)
    report = bundle(net, rounded(net.Gemm(y, matrix, transB=1)), tmp_path, canonicalize_qnn=canonicalize)
    assert report.device_use.peak_memory_bytes < 1.15 * (128 * 64 * 9 + 128 * 512)
    assert {"conv", "matmul"} <= {kernel.kernel for kernel in report.kernels}
    assert_right(benchmark(tmp_path))


def test_the_benchmark_times_each_launch_and_caches_the_program(built):
    first, second = benchmark(built), benchmark(built, runs=2)
    names = [kernel["name"] for kernel in json.loads((built / "report.json").read_text())["kernels"]]
    assert_right(second)
    assert "kernels compiled" in first.stdout and "from the cache" in second.stdout
    times = {name: float(time) for time, name in re.findall(r"([\d.]+) ms  (step\w+)", second.stdout)}
    assert list(times) == names and sum(times.values()) > 0

    (cached,) = built.glob("kernels-*.bin")
    cached.write_bytes(cached.read_bytes()[:-100] + bytes(100))
    assert_right(damaged := benchmark(built))
    assert "kernels compiled" in damaged.stdout
    assert "kernels compiled" in under_oclgrind(built).stdout  # Another driver doesn't load this one's binary.


def test_the_benchmark_finds_wrong_outputs(built):
    spoil_sample(built)
    done = benchmark(built)
    assert (done.returncode, "output 0: WRONG" in done.stdout) == (3, True)


@pytest.mark.parametrize("target", ["adreno", "hexagon"])
def test_the_weights_of_another_training_are_refused(tmp_path, target):
    for seed in (0, 1):
        net = Net()
        model = net.save(tmp_path / "m.onnx", net.MatMul(net.input("x", [2, 16]), floats(16, 16, seed=seed)))
        converters.convert(model, target, tmp_path / str(seed), verify=False)
    shutil.copy(tmp_path / "1/weights.bin", tmp_path / "0")
    with pytest.raises(EngineError, match="weights"):
        converters.run(tmp_path / "0", {"x": floats(2, 16)})


@pytest.mark.extended
def test_oclgrind_would_see_a_stray_access_and_a_race(tmp_path):
    net = Net()
    bundle(net, net.Softmax(net.feed(floats(2, 64))), tmp_path)
    text = (tmp_path / "kernels.cl").read_text()
    for old, new, complaint in [
        ("j0 < 16", "j0 < 17", "Invalid read"),
        ("barrier(CLK_LOCAL_MEM_FENCE)", "", "data race"),
    ]:
        (tmp_path / "kernels.cl").write_text(text.replace(old, new))
        assert complaint in under_oclgrind(tmp_path).stderr


def test_errors_are_returned_with_their_cause(built):
    def error(**arguments):
        done = benchmark(built, **arguments)
        assert done.returncode == 1
        return done.stderr

    assert "no-such.so was not found" in error(library="no-such.so")
    assert "clGetPlatformIDs was not found" in error(library="libm.so.6")
    assert "no OpenCL device" in error(OCL_ICD_VENDORS=str(built / "nothing"))
    heading = (built / "kernels.cl").read_text().splitlines(keepends=True)[0]
    (built / "kernels.cl").write_text("kernel void other() {}")
    assert "kernels.cl does not belong to this code" in error()
    (built / "kernels.cl").write_text(heading + "kernel void other() {}")
    assert "kernels.cl has no kernel step0" in error()
    (built / "kernels.cl").write_text(heading + "kernel void broken() { undeclared_name; }")
    assert re.search("does not compile.*undeclared_name", error(), re.DOTALL)
    (built / "weights.bin").write_bytes(b"short")
    assert "weights.bin has 5 bytes" in error()
    (built / "kernels.cl").unlink()
    assert "kernels.cl can't be read" in error()


def test_without_a_device_it_converts_and_says_how_to_get_one(example, tmp_path):
    environment = os.environ | {"OCL_ICD_VENDORS": str(tmp_path / "nothing")}
    done = lowerdeck("convert", example, "--target", "adreno", "--out", tmp_path, env=environment)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (done.returncode, report["status"], report["verification"]["status"]) == (5, "failed", "unavailable")
    assert "apt-get install pocl-opencl-icd ocl-icd-libopencl1" in report["diagnostics"][-1]["hint"]
    build(tmp_path)
    assert_right(benchmark(tmp_path))  # The check can still be made elsewhere.


APP = """
#include <stdlib.h>
int main(int count, char **arguments) {
    float *input = calloc(1, MODEL_INPUT_0_BYTES), output[MODEL_OUTPUT_0_BYTES / 4], total = 0;
    if (run_once(arguments[count - 1], NULL, NULL, NULL) != MODEL_BAD_ARGUMENT) return 2;
    if (run_once(arguments[count - 1], "/no/such/folder", (const void *[]){input}, (void *[]){output})) return 1;
    for (size_t i = 0; i < sizeof output / 4; ++i) total += output[i];
    printf("%.4f", total);
}
"""


def test_a_cmake_project_takes_the_bundle_as_its_note_says(built, tmp_path_factory):
    app, note = tmp_path_factory.mktemp("app"), (built / "ADRENO.md").read_text()
    cmake, c = (re.search(rf"```{language}\n(.*?)```", note, re.DOTALL)[1] for language in ("cmake", "c"))
    (app / "main.c").write_text(c + APP)
    header = "cmake_minimum_required(VERSION 3.16)\nproject(app C)\nadd_executable(your_library main.c)\n"
    (app / "CMakeLists.txt").write_text(header + cmake.replace("path/to/this/folder", str(built)))
    for source in (app, built):
        subprocess.run(["cmake", "-S", source, "-B", source / "build"], check=True, capture_output=True)
        subprocess.run(["cmake", "--build", source / "build"], check=True, capture_output=True)
    assert (
        subprocess.run([app / "build/your_library", built], capture_output=True, text=True, check=True).stdout
        == "1.0000"
    )
    assert subprocess.run([built / "build/benchmark", built], capture_output=True, check=False).returncode == 0


@pytest.mark.extended
def test_the_host_code_cross_compiles_for_64_bit_arm(built):
    zig(built, "cc", "-target", "aarch64-linux-gnu", *STRICT, "-O2", "model.c", "benchmark.c", "-lm", "-o", "arm")
    assert Path(built / "arm").read_bytes()[18:20] == (183).to_bytes(2, "little")  # EM_AARCH64
