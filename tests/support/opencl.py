"""Builds an Adreno bundle as its user would, and runs its benchmark on other OpenCL implementations."""

import os
import re
import subprocess

import converters
from tests.support.checks import assert_verified
from tests.support.models import Net, floats

OCLGRIND = "/usr/lib/oclgrind/liboclgrind-rt.so"
STRICT = ["-std=c11", "-Wall", "-Wextra", "-Werror"]


def bundle(net, outputs, folder, **options):
    """Converts and verifies, then builds the benchmark in `folder`."""
    model = net.save(folder / "model.onnx", *([outputs] if isinstance(outputs, str) else outputs))
    report = converters.convert(model, "adreno", folder, inputs=net.feeds, **options)
    assert_verified(report)
    build(folder)
    return report


def build(folder):
    subprocess.run(["gcc", *STRICT, "model.c", "benchmark.c", "-lm", "-o", "benchmark"], cwd=folder, check=True)


def benchmark(folder, library=None, runs=1, **environment):
    command = [folder / "benchmark", folder, str(runs), *([library] if library else [])]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)


def assert_right(done):
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr[:2000]
    assert "output 0: ok" in done.stdout


def under_oclgrind(folder, **environment):
    """It reports races, stray accesses and misused calls on stderr."""
    checks = {"OCLGRIND_DATA_RACES": "1", "OCLGRIND_UNIFORM_WRITES": "1", "OCLGRIND_CHECK_API": "1"}
    return benchmark(folder, OCLGRIND, **checks | environment)


def convolution_counts(folder, channels, side, stride):
    """Multiply-adds executed per texel read, and accumulators, of a 3×3 layer with a residual. Every texel of outputs
    costs the same, so the layer is cut to eight outputs to spare oclgrind."""
    net = Net()
    x = net.feed(floats(1, channels, side, side))
    y = net.Conv(x, floats(8, channels, 3, 3) / 32, floats(8), pads=[1] * 4, strides=[stride] * 2, name="layer")
    shortcut = net.MaxPool(net.feed(floats(1, 8, side // stride, side // stride)), kernel_shape=[3, 3], pads=[1] * 4)
    report = bundle(net, net.Relu(net.Add(y, shortcut)), folder)
    (name,) = (kernel.name for kernel in report.kernels if kernel.kernel == "conv")
    assert_right(done := benchmark(folder, OCLGRIND, OCLGRIND_INST_COUNTS="1"))
    listing = done.stdout.split(f"kernel '{name}'")[1].split("Instructions executed")[0]
    products, images, buffers = (
        sum(map(int, re.findall(rf"([\d]+) - call _Z\d+{function}", listing.replace(",", ""))))
        for function in ("mad", "read_image", "vload")
    )
    body = (folder / "kernels.cl").read_text().split(f"kernel void {name}")[1].split("kernel void")[0]
    return 4 * products / (images + buffers), body.count("float4 total")
