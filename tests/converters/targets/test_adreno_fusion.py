"""What shares a launch on Adreno. Each model is right on PoCL against ONNX Runtime, and clean under oclgrind."""

import numpy as np
import pytest
from hypothesis import strategies as st

from tests.support.marks import extended
from tests.support.models import Net, floats
from tests.support.opencl import assert_right, benchmark, bundle, under_oclgrind
from tests.support.properties import swept


def layer(net, x, inputs, outputs, size=1, seed=0):
    return net.Conv(x, floats(outputs, inputs, size, size, seed=seed) / (inputs * size), pads=[size // 2] * 4)


def launches_between_layers(folder, build, channels=8, **options):
    """Returns the kernels of `build(net, image)`, which has a convolution on either side."""
    net = Net(opset=20)
    y = build(net, layer(net, net.feed(floats(2, 3, 6, 7)), 3, channels))
    report = bundle(net, layer(net, y, channels, 4, seed=1), folder, **options)
    assert_right(under_oclgrind(folder))
    return [kernel.kernel for kernel in report.kernels[2:-2]]


@swept(
    st.sampled_from(["linear", "nearest", "cubic"]),
    st.sampled_from(["zeros", "border", "reflection"]),
    st.sampled_from([3, 8]),
    examples=6,
    quick=[("linear", "zeros", 8)],
)
def test_a_grid_sample_is_one_launch(tmp_path_factory, mode, padding, channels):
    def build(net, x):
        return net.GridSample(x, net.feed(floats(2, 5, 4, 2)), mode=mode, padding_mode=padding)

    assert launches_between_layers(tmp_path_factory.mktemp("out"), build, channels) == ["loops"]


@pytest.mark.parametrize("mode", ["linear", extended("nearest"), extended("cubic")])
def test_a_resize_is_one_launch(tmp_path, mode):
    assert (
        len(launches_between_layers(tmp_path, lambda net, x: net.Resize(x, "", np.float32([1, 1, 2, 1.5]), mode=mode)))
        == 1
    )


def test_a_deformable_convolution_is_two_launches(tmp_path):
    def build(net, x):
        offsets, mask = layer(net, x, 8, 18, seed=2), net.Sigmoid(layer(net, x, 8, 9, seed=3))
        return net.DeformConv(x, floats(8, 8, 3, 3) / 8, offsets, floats(8), mask, pads=[1] * 4)

    assert sorted(launches_between_layers(tmp_path, build)) == ["conv", "conv", "conv", "loops"]


def test_a_group_norm_runs_where_the_image_lies(tmp_path):
    def build(net, x):
        rows = net.InstanceNormalization(net.Reshape(x, [2, 2, -1]), np.ones(2, "float32"), np.zeros(2, "float32"))
        y = net.Add(net.Mul(net.Reshape(rows, [2, 16, 6, 7]), floats(16, 1, 1)), floats(16, 1, 1, seed=1))
        return net.Mul(y, net.Sigmoid(y))

    assert launches_between_layers(tmp_path, build, 16) == ["layer_norm"]


@pytest.mark.parametrize("storage", ["image", extended("buffer")])
def test_a_convolution_applies_a_gate_or_a_relu_as_it_reads(tmp_path, storage):
    def build(net, x):
        residual = net.Add(x, layer(net, net.Relu(x), 8, 8, size=3))
        return net.Mul(residual, net.Sigmoid(layer(net, net.GlobalAveragePool(residual), 8, 8)))

    assert launches_between_layers(tmp_path, build, storage=storage) == ["conv", "reduce", "conv"]


@swept(
    st.sampled_from([1, 5, 13]),
    st.sampled_from([2, 8, 19]),
    st.sampled_from([4, 6, 16, 32]),
    examples=5,
    quick=[(13, 11, 4)],
)
def test_attention_with_enough_heads_to_share_reads_among_queries(tmp_path_factory, queries, keys, width):
    """The last group of queries and the last block of keys are partial, and the first query sees only one key."""
    net, folder, heads = Net(), tmp_path_factory.mktemp("out"), 400
    scaled = net.Mul(net.feed(floats(1, heads, queries, width)), np.float32(0.5))
    scores = net.MatMul(scaled, net.feed(floats(1, heads, width, keys) * 4))
    mask = np.where(np.tri(queries, keys), 0, -np.inf).astype("float32")
    y = net.MatMul(net.Softmax(net.Add(scores, mask)), net.feed(floats(1, heads, keys, width, seed=1)))
    assert [kernel.kernel for kernel in bundle(net, y, folder).kernels] == ["attention"]
    assert_right(under_oclgrind(folder))


def test_teams_work_with_the_remedy_for_qualcomms_compiler(tmp_path):
    net = Net()
    bundle(net, net.Softmax(net.feed(floats(3, 500))), tmp_path)
    assert_right(done := benchmark(tmp_path, POCL_EXTRA_BUILD_FLAGS="-Dcl_qcom_ext_host_ptr"))
    assert ", driver " in done.stdout
