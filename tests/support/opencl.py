"""Builds an Adreno bundle as its user would, and runs its benchmark on other OpenCL implementations."""

import os
import subprocess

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
