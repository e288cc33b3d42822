"""Each tuned kernel on awkward shapes: right on PoCL against ONNX Runtime, and right and clean under oclgrind."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies as st

from tests.support.checks import assert_like_runtime, convert_and_run
from tests.support.models import Net, floats, integers
from tests.support.opencl import assert_right, benchmark, bundle, changed_driver, under_oclgrind
from tests.support.properties import swept

OPTIONS = st.fixed_dictionaries(
    {"storage": st.sampled_from(["image", "buffer"]), "precision": st.sampled_from(["fp32", "fp32", "fp16"])}
)
IMAGE = {"storage": "image", "precision": "fp32"}


def check(net, outputs, kernels, options, small_groups=False):
    with tempfile.TemporaryDirectory() as name:
        report = bundle(net, outputs, folder := Path(name), **options)
        assert_right(under_oclgrind(folder))
        if small_groups:
            assert_right(under_oclgrind(folder, OCLGRIND_MAX_WGSIZE="2"))
    assert set(kernels) <= {kernel.kernel for kernel in report.kernels}
    return report


def between_layers(net, x):
    """Makes a tensor live on the device, packed, instead of in the caller's dense buffer."""
    return net.MaxPool(x, kernel_shape=[1, 2], pads=[0, 0, 0, 1])


@swept(
    st.tuples(st.integers(1, 9), st.integers(1, 9), st.sampled_from([1, 1, 2])),
    st.tuples(st.integers(1, 3), st.sampled_from([1, 2, 3, 5, 8])),
    st.tuples(st.integers(1, 2), st.integers(1, 2), st.integers(0, 2), st.integers(0, 18)),
    OPTIONS,
    examples=6,
    quick=[((5, 7, 1), (3, 3), (1, 1, 1, 10), IMAGE)],
    further=[((3, 4, 2), (2, 8), (2, 1, 2, 5), IMAGE | {"storage": "buffer"})],
)
def test_convolution_with_bias_residual_and_activation_is_one_kernel(channels, kernel, geometry, options):
    (inputs, outputs, groups), (stride, dilation, pad, extra) = channels, geometry
    outputs *= 4 if groups > 1 and outputs % 4 else 1
    net = Net()
    x = between_layers(net, net.feed(floats(2, inputs * groups, kernel[0] * 2, kernel[1] * 2 + extra)))
    attributes = {"strides": [stride] * 2, "dilations": [dilation] * 2, "pads": [0, pad, 1, pad], "group": groups}
    filters = [floats(outputs * groups, inputs, *kernel, seed=seed) / 4 for seed in (0, 1)]
    first, second = (net.Conv(x, weights, floats(outputs * groups), **attributes) for weights in filters)
    y = net.Relu(net.Add(first, second, name="residual"), name="activation")
    report = check(net, between_layers(net, y), [], options)
    fused = [kernel for kernel in report.kernels if "activation" in kernel.nodes and kernel.multiply_adds]
    assert [(kernel.kernel in ("conv", "depthwise"), "residual" in kernel.nodes) for kernel in fused] == [(True, True)]


@swept(
    st.integers(2, 11),
    st.sampled_from([3, 5]),
    st.integers(1, 2),
    st.integers(3, 17),
    OPTIONS,
    examples=6,
    quick=[(7, 3, 1, 9, IMAGE)],
)
def test_depthwise(channels, size, stride, width, options):
    net = Net()
    x, filters = net.feed(floats(1, channels, 4, width)), floats(channels, 1, size, size) / 3
    y = net.Conv(x, filters, floats(channels), group=channels, strides=[stride] * 2, pads=[size // 2] * 4)
    check(net, net.Clip(y, np.float32(0), np.float32(6)), ["depthwise"], options)


@swept(st.integers(1, 19), st.integers(1, 13), st.integers(1, 10), OPTIONS, examples=6, quick=[(9, 6, 5, IMAGE)])
def test_products_read_transposed_operands_in_place(rows, depth, columns, options):
    net = Net()
    a = net.MatMul(net.feed(floats(2, rows, depth)), floats(depth, depth) / 3)
    b = net.MatMul(net.feed(floats(2, columns, 3)), floats(3, depth) / 3)
    y = net.Tanh(net.MatMul(a, net.Transpose(b, perm=[0, 2, 1])))
    assert [kernel.kernel for kernel in check(net, y, [], options).kernels] == ["matmul"] * 3


@swept(
    st.sampled_from([np.int8, np.uint8]),
    st.integers(1, 9),
    st.integers(1, 9),
    st.sampled_from(["image", "buffer"]),
    examples=6,
    further=[(np.uint8, 6, 5, "image")],
)
def test_products_of_bytes_are_exact(dtype, inputs, outputs, storage):
    net = Net()
    x, zeros = net.feed(integers(dtype, 1, inputs, 5, 11)), (dtype(7), dtype(100))
    image = net.ConvInteger(x, integers(dtype, outputs, inputs, 3, 3), *zeros, pads=[1] * 4)
    check(
        net,
        [image, net.MatMulInteger(x, integers(dtype, 11, outputs), *zeros)],
        ["conv", "matmul"],
        {"storage": storage},
    )


@swept(
    st.lists(st.sampled_from([1, 3, 6, 17, 50]), min_size=3, max_size=3),
    st.integers(0, 2),
    OPTIONS,
    examples=6,
    quick=[([2, 50, 3], 1, IMAGE)],
    further=[([3, 17, 1030], 2, IMAGE), ([2, 300, 7], 1, IMAGE)],
)
def test_softmax_layer_norm_and_reductions(shape, axis, options):
    net, shape[axis] = Net(), max(shape[axis], 17)
    x = net.Sin(net.feed(floats(*shape)))
    normalized = net.LayerNormalization(x, floats(*shape[axis:]), floats(*shape[axis:], seed=1), axis=axis)
    outputs = [net.Softmax(x, axis=axis), normalized, net.ReduceMax(x, [axis]), net.ReduceL1(x, [0, axis or 1])]
    check(net, outputs, ["softmax", "layer_norm", "reduce"], options, small_groups=True)


@swept(
    st.integers(2, 300),
    st.integers(0, 1),
    st.integers(0, 1),
    st.sampled_from([np.float32, np.int32, np.int64]),
    examples=6,
    quick=[(3, 1, 0, np.float32)],
    further=[
        (2049, 1, 1, np.float32),  # Too long for local memory.
        (257, 0, 0, np.int64),
    ],
)
def test_top_k_and_running_totals(length, axis, largest, dtype):
    net = Net()
    x = net.feed(np.moveaxis(np.round(floats(2, length) * 9), 1, axis).astype(dtype, order="C"))  # With many ties.
    top = net.TopK(x, [(length + 1) // 2], axis=axis, largest=largest, outputs=2)
    total = net.CumSum(x, np.int32(axis), exclusive=largest, reverse=axis)
    check(net, [*top, total], ["sort", "prefix"], {}, small_groups=length < 300)


# An OpenCL library whose kernels take 64 work items in a group, although its device takes more, as on Adreno.
LOW_KERNEL_LIMIT = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>
int clGetKernelWorkGroupInfo(void *kernel, void *device, unsigned what, size_t size, size_t *limit, void *given) {
    return *limit = 64, what == 0x11B0 ? 0 : -30;
}
int clEnqueueNDRangeKernel(void *queue, void *kernel, unsigned rank, void *offset, void *items, size_t *group,
                           unsigned waits, void *events, void *event) {
    __typeof__(clEnqueueNDRangeKernel) *real = dlsym(RTLD_NEXT, "clEnqueueNDRangeKernel");
    return *group > 64 ? -54 : real(queue, kernel, rank, offset, items, group, waits, events, event);
}
"""


def test_work_groups_stay_within_a_limit_of_64(tmp_path):
    net = Net()
    x = net.feed(floats(1, 8, 6, 1500))
    y = net.Softmax(net.Conv(x, floats(8, 8, 3, 3) / 8, pads=[1] * 4))
    bundle(net, [net.CumSum(y, np.int32(3)), *net.TopK(x, [5], outputs=2), net.ReduceMax(y, [1, 3])], tmp_path)
    assert "up to 512" in next(tmp_path.glob("ir/*loops.txt")).read_text()
    assert_right(benchmark(tmp_path, changed_driver(tmp_path, LOW_KERNEL_LIMIT)))


def test_a_tensor_too_large_for_an_image_is_a_buffer(tmp_path):
    net = Net()
    wide = net.Relu(net.MatMul(net.feed(floats(2, 3)), floats(3, 66_001)))
    bundle(net, net.Softmax(net.MatMul(wide, floats(66_001, 5) / 256)), tmp_path)
    text = (tmp_path / "kernels.cl").read_text()
    assert "f32[2,66001] in a buffer" in text and "f32[2,5] in a 2x2 image" in text


@pytest.mark.extended
def test_a_kernel_never_has_more_arguments_than_the_device_takes(tmp_path):
    net = Net()
    parts = [net.feed(floats(1, 2, seed=seed)) for seed in range(150)]
    bundle(net, net.Concat(*parts, axis=1), tmp_path)
    kernels = (tmp_path / "kernels.cl").read_text().split("kernel void")[1:]
    assert 1 < max(text.count("*restrict") for text in kernels) <= 128


@pytest.mark.parametrize("target", ["hexagon", "adreno"])
def test_indices_widen_where_32_bits_would_overflow(target):
    net, side = Net(), 70_000
    virtual = net.Reshape(net.Expand(net.feed(data := floats(side, 1)), [side, side]), [-1])
    y = net.Slice(virtual, [5], [side**2], [0], [side**2 // 7])
    _, actual = convert_and_run(net.model(y), net.feeds, target, verify=False)
    np.testing.assert_array_equal(actual[y], data[np.arange(5, side**2, side**2 // 7) // side, 0])


def test_float16_models_keep_their_interface():
    net = Net()
    x = net.Cast(net.feed(floats(3, 6)), to=10)
    y = net.MatMul(net.Add(x, net.feed(floats(3, 6, dtype=np.float16))), floats(6, 5, dtype=np.float16))
    report = assert_like_runtime(net, y, "adreno", tolerance=1e-2)
    assert [info.artifact_dtype for info in (*report.inputs, *report.outputs)] == ["float32", "float16", "float16"]
    assert report.diagnostics == []


@pytest.mark.extended
@pytest.mark.parametrize("groups", [1, 10])
def test_short_sums_finish_each_pixel_by_itself(tmp_path, groups):
    net = Net()
    x = between_layers(net, net.feed(floats(1, 10, 19, 23)))  # The last run of a row is not whole.
    y = net.Relu(net.Add(net.Conv(x, floats(10, 10 // groups, 1, 3), pads=[0, 1, 0, 1], group=groups), x))
    bundle(net, between_layers(net, y), tmp_path)
    assert_right(under_oclgrind(tmp_path))
    assert "for (int p0" not in (tmp_path / "kernels.cl").read_text()


@pytest.mark.extended
@pytest.mark.parametrize(("rows", "has_groups"), [(1030, False), (30, True)])
def test_many_short_rows_get_a_work_item_each(tmp_path, rows, has_groups):
    net = Net()
    bundle(net, net.Softmax(net.feed(floats(rows, 41))), tmp_path)
    assert_right(under_oclgrind(tmp_path))
    assert ("barrier" in (tmp_path / "kernels.cl").read_text().split("kernel void")[1]) == has_groups
