"""The C calls that take sizes, built as a user would, with the sanitizers."""

import os
import subprocess

import numpy as np
import pytest

import converters
from tests.support.checks import assert_verified, onnx_runtime
from tests.support.hexagon import STRICT
from tests.support.marks import extended
from tests.support.models import Net, floats
from tests.support.opencl import assert_right, benchmark, build

# Its input has just the bytes of its true shape, so that reading any padding shows.
MAIN = r"""
#include <stdio.h>
#include <stdlib.h>
int main(int count, char **arguments) {
    const int32_t sizes[NET_SIZE_COUNT] = {atoi(arguments[count - 2]), atoi(arguments[count - 1])};
    int32_t found[NET_OUTPUT_SIZE_COUNT];
    const size_t length = sizes[0] * 3 * sizes[1];
    float *x = malloc(4 * length), *joined = malloc(NET_OUTPUT_0_BYTES), *large = malloc(NET_OUTPUT_1_BYTES);
    if (fread(x, 4, length, stdin) != length) return 99;
    const void *inputs[NET_OWN_INPUT_COUNT] = {x};
    void *outputs[NET_OWN_OUTPUT_COUNT] = {joined, large};
    RUN
    if (code) return code;
    fwrite(joined, 4, found[0] * 3 * found[1], stdout);
    fwrite(large, 4, found[2], stdout);
}
"""
ON_A_HOST = """
    {0} *self = NULL;
    {0}_error error;
    if ({0}_create(&({0}_config){{.folder = "."}}, &self, &error)) return fputs(error.message, stderr), 98;
    const int code = {0}_run_sized(self, sizes, inputs, outputs, found, &error);
    if (code) fputs(error.message, stderr);
    {0}_destroy(self);
"""
ON_THE_DSP = """
    char *weights = aligned_alloc(128, NET_WEIGHTS_BYTES + 128), *workspace = aligned_alloc(128, NET_WORKSPACE_BYTES);
    if (fread(weights, 1, NET_WEIGHTS_BYTES + 1, fopen("weights.bin", "rb")) != NET_WEIGHTS_BYTES) return 98;
    const int code = net_run_sized(weights, workspace, sizes, inputs, outputs, found);
"""


@pytest.mark.parametrize(
    ("target", "source", "run", "bad_size"),
    [
        ("adreno", "model", ON_A_HOST.format("net"), 7),
        ("hexagon", "host", ON_A_HOST.format("net_host"), 6),
        extended("hexagon", "model", ON_THE_DSP, 4),
    ],
    ids=["adreno", "fastrpc", "dsp"],
)
def test_true_shapes_go_in_and_come_out(target, source, run, bad_size, fastrpc, tmp_path):
    net = Net()
    x = net.input("x", ["rows", 3, "*/ n\\"])
    large = net.Compress(x, net.Reshape(net.Greater(x, np.float32(1.5)), [-1]), name="*/ large")
    model = net.save(tmp_path / "m.onnx", net.Softmax(net.Concat(x, x, axis=2)), large)
    bounds = {"rows": 3, "*/ n\\": 7, "*/ large": 12}
    assert converters.convert(model, target, tmp_path, prefix="net", max_dims=bounds, verify=False).errors == []
    (tmp_path / "main.c").write_text(f'#include "{source}.h"' + MAIN.replace("RUN", run))
    flags = ["-std=c11", *STRICT, "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    subprocess.run(["gcc", *flags, "main.c", f"{source}.c", "-lm", "-o", "main"], cwd=tmp_path, check=True)

    def call(array):
        command, environment = ["./main", *map(str, array.shape[::2])], os.environ | fastrpc
        environment |= {"ASAN_OPTIONS": "detect_leaks=0"}
        return subprocess.run(command, input=array.tobytes(), cwd=tmp_path, env=environment, capture_output=True)

    for array in floats(2, 3, 4), floats(3, 3, 7), floats(1, 3, 1):
        done = call(array)
        assert done.returncode == 0, done.stderr
        expected = np.concatenate([x.ravel() for x in onnx_runtime(model, {"x": array}).values()])
        np.testing.assert_allclose(np.frombuffer(done.stdout, np.float32), expected, rtol=1e-5)
    too_long, too_many = call(floats(1, 3, 8)), call(np.full((1, 3, 5), 2, np.float32))
    assert (too_long.returncode, too_many.returncode) == (bad_size, bad_size + 1)
    if run != ON_THE_DSP:
        assert b"size 1 is 8, and must be from 1 to 7" in too_long.stderr
        assert b"needs a size of 15, and its bound is 12" in too_many.stderr


@pytest.mark.extended
@pytest.mark.parametrize(("target", "host_code"), [("adreno", "model.c"), ("hexagon", "host.c")])
def test_the_benchmark_checks_a_padded_sample(target, host_code, fastrpc, tmp_path):
    net = Net()
    x = net.input("x", ["n", 3])
    model = net.save(tmp_path / "m.onnx", net.Exp(x), net.NonZero(net.Relu(net.RandomNormalLike(x))))
    assert_verified(converters.convert(model, target, tmp_path, max_dims={"n": 6}, inputs={"x": floats(4, 3)}))
    build(tmp_path, host_code)
    assert_right(benchmark(tmp_path, **fastrpc))
