"""Tiles of every size in each arithmetic, attention and transposed convolutions, against ONNX Runtime."""

import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import strategies as st

import converters
from converters.engines.mesa import Mesa
from converters.targets.adreno.schedules import products
from tests.support.checks import assert_like_runtime, assert_verified
from tests.support.marks import extended
from tests.support.models import Net, floats, integers
from tests.support.opencl import assert_right, benchmark, bundle, changed_driver, on_mesa, under_oclgrind
from tests.support.properties import swept

STORAGE = st.sampled_from(["image", "buffer"])
WINDOWS = st.fixed_dictionaries(
    {
        "strides": st.tuples(st.integers(1, 2), st.integers(1, 2)),
        "dilations": st.tuples(st.just(1), st.integers(1, 2)),
        "pads": st.tuples(*[st.integers(0, 2)] * 4),
    }
)
PADDED = {"strides": (1, 1), "dilations": (1, 1), "pads": (1, 1, 1, 2)}


def with_tile(number):
    """Small layers would all get the smallest tile, to fill the GPU."""
    return patch.object(products, "best_tile", lambda work, _: work.tiles()[number % len(work.tiles())])


def packed(net, x):
    return net.MaxPool(x, kernel_shape=[1, 2], pads=[0, 0, 0, 1])


@swept(
    st.sampled_from([3, 8, 21, 64]),
    st.sampled_from([5, 24]),
    st.sampled_from([1, 3, 8]),
    WINDOWS,
    st.integers(0, 23),
    STORAGE,
    examples=6,
    quick=[(64, 24, 3, PADDED, 11, "image")],
    further=[(21, 24, 1, PADDED, 20, "buffer")],
)
def test_every_tile_is_right_at_the_borders(inputs, outputs, size, window, tile, storage):
    net = Net()
    y = net.Conv(
        packed(net, net.feed(floats(1, inputs, 3, 17))), floats(outputs, inputs, 2, size) / 8, floats(outputs), **window
    )
    with with_tile(tile), tempfile.TemporaryDirectory() as name:
        bundle(net, packed(net, net.Relu(y)), Path(name), storage=storage)
        assert_right(under_oclgrind(Path(name)))


@swept(
    st.sampled_from([np.int8, np.uint8]),
    st.sampled_from([(np.int8, 0), (np.uint8, 131), (np.int8, -5)]),
    st.sampled_from([3, 8, 13, 32, 70]),
    st.sampled_from([1, 1, 2]),
    WINDOWS,
    st.integers(0, 23),
    examples=6,
    quick=[(np.int8, (np.uint8, 131), 70, 1, PADDED, 11)],
    further=[(np.uint8, (np.int8, 0), 32, 2, PADDED, 3)],
)
def test_dot_products_are_exact_with_the_extension_and_without(input_type, weights, depth, groups, window, tile):
    (weight_type, weight_zero), net = weights, Net()
    shrink = 1 if input_type == weight_type else 4  # ONNX Runtime's kernels for mixed signs can saturate.
    x = packed(net, net.feed(integers(input_type, 1, depth * groups, 3, 11) // input_type(shrink)))
    zeros = input_type(7), weight_type(weight_zero)
    image = net.ConvInteger(x, integers(weight_type, 16, depth, 3, 3), *zeros, group=groups, **window)
    rows = net.feed(integers(input_type, 9, depth) // input_type(shrink))
    matrix = net.MatMulInteger(rows, integers(weight_type, depth, 6), *zeros)
    with with_tile(tile), tempfile.TemporaryDirectory() as name:
        bundle(net, [image, matrix], folder := Path(name), sample_data="own")  # A seeded one is not shrunk.
        assert_right(under_oclgrind(folder))
        assert_right(done := on_mesa(folder, Mesa.installed()))
    assert "multiplied with cl_khr_integer_dot_product" in done.stdout


# A driver that lists Qualcomm's extension. Its function is as Qualcomm's programming guide describes it.
QUALCOMM_DRIVER = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
int clGetDeviceInfo(void *device, unsigned what, size_t size, void *value, size_t *given) {
    __typeof__(clGetDeviceInfo) *real = dlsym(RTLD_NEXT, "clGetDeviceInfo");
    if (what != 0x1030) return real(device, what, size, value, given);
    if (value) strcpy(value, "cl_qcom_dot_product8");
    if (given) *given = sizeof "cl_qcom_dot_product8";
    return 0;
}
void *clCreateProgramWithSource(void *context, unsigned count, const char **texts, const size_t *sizes, int *status) {
    __typeof__(clCreateProgramWithSource) *real = dlsym(RTLD_NEXT, "clCreateProgramWithSource");
    const char *both[] = {getenv("BUILT_IN"), texts[0]};
    return real(context, 2, both, (size_t[]){strlen(both[0]), sizes[0]}, status);
}
"""
QUALCOMM_DOT = """int qcom_dot8_acc(uint signed_bytes, uint unsigned_bytes, int total) {
    const int4 each = convert_int4(as_char4(signed_bytes)) * convert_int4(as_uchar4(unsigned_bytes));
    return add_sat(total, each.x + each.y + each.z + each.w);
}
"""


def test_qualcomms_dot_product_is_used_where_it_compiles(tmp_path):
    net = Net()
    bundle(net, net.MatMulInteger(net.feed(integers(np.int8, 3, 20)), integers(np.int8, 20, 6)), tmp_path)
    driver = changed_driver(tmp_path, QUALCOMM_DRIVER)
    for built_in, is_used in (QUALCOMM_DOT, True), ("\n", False):
        for cached in tmp_path.glob("kernels-*.bin"):
            cached.unlink()
        done = benchmark(tmp_path, driver, BUILT_IN=built_in)
        assert (done.returncode, "with cl_qcom_dot_product8" in done.stdout) == (0, is_used), done.stderr


@pytest.mark.parametrize(("depth", "tile", "storage"), [(70, 11, "image"), extended(148, 2, "buffer")])
def test_half_arithmetic_is_verified_on_a_device_that_has_it(mesa, depth, tile, storage, tmp_path):
    net = Net()
    x = net.Conv(packed(net, net.feed(floats(1, depth, 3, 9))), floats(8, depth, 3, 3) / 16, floats(8), pads=[1] * 4)
    with with_tile(tile):
        report = bundle(net, net.MatMul(net.Relu(x), floats(9, 5)), tmp_path, arithmetic="half", storage=storage)
    assert "llvmpipe" in report.verification.engine and report.diagnostics == []
    assert report.options["precision"] == "fp16" and report.device_use.computes_halves
    assert "has no cl_khr_fp16" in benchmark(tmp_path).stderr  # PoCL


@pytest.mark.extended
def test_long_half_sums_are_carried_to_float32(mesa):
    """In halves alone, a sum of ones stops at 2,048."""
    net = Net()
    x = packed(net, net.feed(np.ones((1, 6400, 1, 2), np.float32)))
    weights = np.ones((4, 6400, 1, 1), np.float32)
    weights[:, ::2] = 0.5
    report = assert_like_runtime(net, net.Conv(x, weights), "adreno", tolerance=1e-6, arithmetic="half")
    assert report.device_use.computes_halves


def test_without_a_device_for_halves_the_report_says_how_to_get_one(tmp_path):
    net = Net()
    model = net.save(tmp_path / "model.onnx", net.Conv(packed(net, net.feed(floats(1, 8, 2, 2))), floats(4, 8, 1, 1)))
    report = converters.convert(model, "adreno", tmp_path, arithmetic="half")
    assert (report.status, report.verification.status) == ("failed", "unavailable")
    assert "make mesa" in report.diagnostics[-1].hint


def heads(net, x, weights, tokens, count, perm=(0, 2, 1, 3)):
    projected = net.Add(net.MatMul(x, weights), floats(weights.shape[1]))
    return net.Transpose(net.Reshape(projected, [2, tokens, count, -1]), perm=perm)


@swept(
    st.integers(1, 19),
    st.sampled_from([3, 8]),
    st.sampled_from([4, 6, 72]),
    st.booleans(),
    STORAGE,
    examples=6,
    quick=[(19, 8, 4, True, "image")],
    further=[(8, 3, 6, False, "buffer")],
)
def test_attention_is_one_kernel(tokens, depth, width, is_guarded, storage):
    net = Net()
    x, allowed = net.feed(floats(2, tokens, 5)), floats(2, 1, tokens, tokens) > -0.5
    allowed[0, 0, :, :9] = False  # A whole block of keys, and with few tokens whole rows.
    queries = heads(net, x, floats(5, 4 * depth), tokens, 4)
    keys = heads(net, x, floats(5, 4 * depth, seed=1), tokens, 4, (0, 2, 3, 1))
    scores = net.Mul(net.MatMul(queries, keys), np.float32(0.4))
    weights = net.Softmax(net.Where(net.feed(allowed), scores, np.float32(-np.inf if is_guarded else -1e9)))
    if is_guarded:
        weights = net.Where(net.IsNaN(weights), np.float32(0), weights)
    mixed = net.MatMul(weights, heads(net, x, floats(5, 4 * width, seed=2), tokens, 4))
    y = net.Tanh(net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), [2, tokens, -1]))
    with tempfile.TemporaryDirectory() as name:
        report = bundle(net, y, Path(name), storage=storage)
        assert_right(under_oclgrind(Path(name)))
    if tokens > 1:
        assert [kernel.kernel for kernel in report.kernels if kernel.kernel != "loops"] == ["matmul", "attention"]


@pytest.mark.extended
def test_attention_whose_weights_are_wanted_too_stays_in_steps():
    net = Net()
    weights = net.Softmax(net.MatMul(net.feed(floats(2, 5, 4)), net.feed(floats(2, 4, 20))))
    report = assert_like_runtime(net, [net.MatMul(weights, net.feed(floats(2, 20, 4))), weights], "adreno")
    assert [kernel.kernel for kernel in report.kernels] == ["matmul", "softmax", "matmul"]


@swept(
    st.integers(1, 5),
    st.integers(2, 3),
    st.integers(1, 2),
    st.integers(0, 1),
    st.sampled_from([1, 2, 6]),
    examples=6,
    quick=[(4, 2, 1, 1, 1)],
)
def test_a_transposed_convolution_multiplies_no_inserted_zeros(size, stride, dilation, pad, groups):
    net = Net()
    attributes = {"strides": [stride] * 2, "dilations": [1, dilation], "pads": [pad, 0, 0, pad], "group": groups}
    y = net.ConvTranspose(net.feed(floats(1, 6, 12, 12)), floats(6, 6 // groups, size, size), floats(6), **attributes)
    report = assert_like_runtime(net, y, "adreno")
    assert_verified(report)
    if size % stride == 0 and dilation == 1:
        needed = 6 * 12 * 12 * (6 // groups) * size * size
        assert sum(kernel.multiply_adds for kernel in report.kernels) < 1.2 * needed
