"""Builds an Adreno bundle as its user would, and runs its benchmark on other OpenCL implementations."""

import os
import subprocess

import numpy as np

import converters
from tests.support.checks import assert_verified

OCLGRIND = "/usr/lib/oclgrind/liboclgrind-rt.so"
STRICT = ["-std=c11", "-Wall", "-Wextra", "-Werror"]


def bundle(net, outputs, folder, **options):
    """Converts and verifies, then builds the benchmark in `folder`."""
    model = net.save(folder / "model.onnx", *([outputs] if isinstance(outputs, str) else outputs))
    report = converters.convert(model, "adreno", folder, inputs=net.feeds, **options)
    assert_verified(report)
    build(folder)
    return report


def build(folder, host_code="model.c"):
    subprocess.run(["gcc", *STRICT, host_code, "benchmark.c", "-lm", "-o", "benchmark"], cwd=folder, check=True)


def benchmark(folder, library=None, runs=1, **environment):
    command = [folder / "benchmark", folder, str(runs), *([library] if library else [])]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)


def assert_right(done):
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr[:2000]
    assert "output 0: ok" in done.stdout, done.stdout


def under_oclgrind(folder, **environment):
    """It reports races, stray accesses and misused calls on stderr."""
    checks = {"OCLGRIND_DATA_RACES": "1", "OCLGRIND_UNIFORM_WRITES": "1", "OCLGRIND_CHECK_API": "1"}
    return benchmark(folder, OCLGRIND, **checks | environment)


def on_mesa(folder, mesa):
    """Runs the benchmark on Mesa's software device, which has halves and dot products."""
    launcher = mesa.launcher()
    command, environment = [*launcher.command, folder / "benchmark", folder, "1"], os.environ | launcher.environment
    return subprocess.run(command, cwd=mesa.root, env=environment, capture_output=True, text=True, check=False)


def changed_driver(folder, source):
    """An OpenCL library that is the system's, but for the functions in this C text."""
    command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-Wl,--no-as-needed", "-l:libOpenCL.so.1", "-o", "driver.so"]
    subprocess.run(command, input=source, text=True, cwd=folder, check=True)
    return folder / "driver.so"


def spilling(report):
    """The tuned kernels in which Mesa's compiler spills."""
    return [kernel.name for kernel in report.kernels if kernel.kernel != "loops" and kernel.mesa.spills]


def multiply_adds_per_slot(report):
    """In the innermost loops of all convolutions and products, each by its share of the work."""
    products = [kernel for kernel in report.kernels if kernel.kernel in ("conv", "matmul")]
    slots = sum(kernel.multiply_adds / kernel.mesa.multiply_adds_per_slot for kernel in products)
    return sum(kernel.multiply_adds for kernel in products) / slots


def spoil_sample(folder):
    """Changes the first inputs in sample.bin, so that its expected outputs no longer belong to them."""
    numbers = np.memmap(folder / "sample.bin", np.float32, "r+", shape=(64,))
    numbers[:] = 40
    numbers.flush()
