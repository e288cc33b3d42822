"""Scatters, sampling, transforms and the like, against ONNX Runtime."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.checks import assert_like_runtime, assert_same, convert_and_run
from tests.support.marks import extended
from tests.support.models import Net, floats
from tests.support.properties import given_on_target

shapes = st.lists(st.integers(1, 4), min_size=1, max_size=4)


def drawn(data, *choices):
    return data.draw(st.sampled_from(choices))


def scatter_elements(net, data):
    shape, reduction = data.draw(shapes), drawn(data, "none", "add", "mul", "max", "min")
    axis, part = data.draw(st.integers(-len(shape), len(shape) - 1)), [data.draw(st.integers(1, n)) for n in shape]
    places = (
        np.argsort(floats(*shape), axis)
        if reduction == "none"
        else np.abs(floats(*shape) * 9).astype(int) % shape[axis]
    )
    indices = places[tuple(map(slice, part))] - np.where(floats(*part) > 0, shape[axis], 0)
    dtype = drawn(data, np.float32, np.int32)
    x, updates = (net.feed((floats(*s) * 4).astype(dtype)) for s in (shape, part))
    return net.ScatterElements(
        x, net.feed(indices) if drawn(data, 0, 1) else indices, updates, axis=axis, reduction=reduction
    )


def scatter_nd(net, data):
    shape = data.draw(shapes)
    depth = data.draw(st.integers(1, len(shape)))
    indices = (floats(2, 3, depth) * 9).astype(int) % shape[:depth] - np.array(shape[:depth]) * drawn(data, 0, 1)
    operands = floats(*shape), indices, floats(2, 3, *shape[depth:])
    return net.ScatterND(*map(net.feed, operands), reduction=drawn(data, "add", "mul", "max", "min"))


def affine_grid(net, data):
    batch, space = data.draw(st.integers(1, 2)), data.draw(st.lists(st.integers(1, 4), min_size=2, max_size=3))
    theta = net.feed(floats(batch, len(space), len(space) + 1))
    return net.AffineGrid(theta, [batch, 1, *space], align_corners=data.draw(st.integers(0, 1)))


def grid_sample(net, data):
    mode = drawn(data, "linear", "nearest", "cubic")
    space = [data.draw(st.integers(2, 5)) for _ in range(2 if mode == "cubic" else drawn(data, 2, 3))]
    grid = floats(2, *[3] * len(space), len(space)) * drawn(data, 0.5, 3)
    attributes = {"padding_mode": drawn(data, "zeros", "border", "reflection"), "align_corners": drawn(data, 0, 1)}
    return net.GridSample(net.feed(floats(2, 3, *space)), net.feed(grid), mode=mode, **attributes)


def roi_align(net, data):
    rois = np.array([[1, 2, 9, 7], [-3, -4, 30, 8], [4, 4, 4.2, 4.1], [0, 0, 13, 11]], np.float32) + np.float32(0.013)
    attributes = {"mode": drawn(data, "avg", "max"), "sampling_ratio": drawn(data, 0, 1, 2), "output_height": 2}
    attributes |= {"coordinate_transformation_mode": drawn(data, "half_pixel", "output_half_pixel"), "output_width": 3}
    operands = floats(2, 3, 10, 12), rois, np.array([1, 0, 1, 0])
    return net.RoiAlign(*map(net.feed, operands), spatial_scale=drawn(data, 1.0, 0.5), **attributes)


def deform_conv(net, data):
    group, offset_group, stride, dilation = (drawn(data, 1, 2) for _ in range(4))
    space = [(n + 1 - dilation * (k - 1) - 1) // stride + 1 for n, k in ((6, 2), (7, 3))]
    operands = floats(2, 4, 6, 7), floats(6, 4 // group, 2, 3), floats(2, offset_group * 12, *space) * 2, floats(6)
    mask = [net.feed(floats(2, offset_group * 6, *space))] * drawn(data, 0, 1)
    attributes = {"strides": [stride] * 2, "dilations": [dilation] * 2, "pads": [1, 0, 0, 1]}
    return net.DeformConv(*map(net.feed, operands), *mask, group=group, offset_group=offset_group, **attributes)


def col2im(net, data):
    stride, dilation, before = drawn(data, 1, 2, 3), drawn(data, 1, 2), drawn(data, 0, 2)
    blocks = [(n + before + 1 - dilation * (k - 1) - 1) // stride + 1 for n, k in ((6, 2), (7, 3))]
    attributes = {"strides": [stride] * 2, "dilations": [dilation] * 2, "pads": [before, before, 1, 1]}
    return net.Col2Im(net.feed(floats(2, 12, np.prod(blocks))), [6, 7], [2, 3], **attributes)


def max_unpool(net, data):
    shape, window = (1, 2, drawn(data, 4, 5), 7), {"kernel_shape": [2, 2], "strides": [2, 2]}
    return net.MaxUnpool(*net.MaxPool(net.feed(floats(*shape)), outputs=2, **window), list(shape), **window)


def determinant(net, data):
    matrices = floats(3, *[drawn(data, 1, 2, 5)] * 2)
    matrices[0, 0, 0], matrices[1, :, 0] = 0, 0  # One needs a pivot, and one is singular.
    return net.Det(net.feed(matrices))


def reverse_sequence(net, data):
    time = drawn(data, 0, 1)
    return net.ReverseSequence(
        net.feed(floats(3, 3, 2)), net.feed(np.array([3, 1, 2])), time_axis=time, batch_axis=1 - time
    )


def tf_idf(net, data):
    attributes = {
        "pool_int64s": [0, 2, 0, 1, 1, 1, 1, 0, 1],
        "ngram_counts": [0, 2, 6],
        "ngram_indexes": [4, 0, 1, 3, 2],
    }
    attributes |= {"min_gram_length": drawn(data, 1, 2), "max_gram_length": drawn(data, 2, 3), "weights": [0.5] * 5}
    tokens = net.feed(np.abs(floats(2, 9) * 5).astype(np.int64) % 3)
    return net.TfIdfVectorizer(
        tokens, max_skip_count=drawn(data, 0, 1, 9), mode=drawn(data, "TF", "IDF", "TFIDF"), **attributes
    )


def stft(net, data):
    window = net.feed(floats(8)) if drawn(data, 0, 1) else ""
    return net.STFT(
        net.feed(floats(2, 30, 1)), np.array(drawn(data, 1, 5)), window, np.array(8), onesided=drawn(data, 0, 1)
    )


def indices_and_slices(net, data):
    x = net.feed(floats(*(shape := data.draw(shapes))))
    bound = st.one_of(st.integers(-6, 6), st.sampled_from([2**63 - 1, -(2**63), 2**31, -(2**31) - 1]))
    axis, step = data.draw(st.integers(-len(shape), len(shape) - 1)), drawn(data, -3, -1, 1, 2)
    start, end = data.draw(bound), data.draw(bound.filter(lambda end: step > 0 or end != 2**63 - 1))
    pads = [data.draw(st.integers(0, 2)), data.draw(st.integers(1 - shape[axis], 2))]
    parts = net.Slice(x, [start], [end], [axis], [step]), net.Pad(x, pads, np.float32(7), [axis])
    return net.Concat(*parts, net.Gather(x, net.feed(np.array([-1, -shape[axis]])), axis=axis), axis=axis)


BUILDERS = [
    *(scatter_elements, scatter_nd, grid_sample, col2im, max_unpool, determinant, reverse_sequence, stft),
    indices_and_slices,
]
SLOW_BUILDERS = [affine_grid, roi_align, deform_conv, tf_idf]


@pytest.mark.parametrize("build", [*BUILDERS, *map(extended, SLOW_BUILDERS)])
@given(data=st.data())
def test_over_attributes_ranks_and_types(build, data):
    net = Net()
    assert_like_runtime(net, build(net, data), "tosa", tolerance=1e-4)


@pytest.mark.extended
@given_on_target(data=st.data(), examples=2)
def test_all_of_them_on_each_target(target, data):
    net = Net()
    assert_like_runtime(net, [build(net, data) for build in BUILDERS + SLOW_BUILDERS], target, tolerance=1e-4)


@given(st.integers(1, 9), st.integers(1, 12), st.sampled_from(["fft", "ifft", "rfft", "irfft"]), st.integers(0, 1))
def test_fourier_transforms_equal_numpys(size, length, kind, axis):
    shape = (size, 3) if axis == 0 else (3, size)
    x = floats(*shape, 1 if kind == "rfft" else 2)
    expected = getattr(np.fft, kind)(x[..., 0] if kind == "rfft" else x[..., 0] + 1j * x[..., 1], length, axis)
    parts = np.stack([expected.real, expected.imag][: 1 if kind == "irfft" else 2], -1).astype(np.float32)
    net = Net()
    y = net.DFT(net.feed(x), np.array(length), np.array(axis), inverse=int(kind[0] == "i"), onesided=int("r" in kind))
    assert_same(convert_and_run(net.model(y), net.feeds, "tosa", verify=False)[1], {y: parts})
