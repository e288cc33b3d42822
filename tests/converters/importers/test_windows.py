"""Pools and convolutions, over their attributes, against ONNX Runtime."""

import numpy as np
import pytest
from hypothesis import strategies as st

import converters
from tests.support.checks import assert_like_runtime, assert_same, convert_and_run, onnx_runtime
from tests.support.marks import extended
from tests.support.models import Net, floats, integers
from tests.support.properties import given_on_target


@st.composite
def windows(draw, ranks=(1, 2, 3), pools=True):
    """Attributes, and the spatial shape of an input that they fit."""
    rank = draw(st.sampled_from(ranks))

    def each(low, high):
        return draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    kernel = each(1, 3)
    attributes = {"kernel_shape": kernel, "strides": each(1, 3)}
    auto_pad = draw(st.sampled_from(["NOTSET", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    if auto_pad.startswith("SAME"):  # ONNX Runtime departs from the standard with dilations or negative pads here.
        attributes["strides"] = [min(pair) for pair in zip(attributes["strides"], kernel, strict=True)]
    else:
        attributes["dilations"] = each(1, 2)
    if auto_pad == "NOTSET":
        attributes["pads"] = [draw(st.integers(0, size - 1 if pools else 3)) for size in kernel * 2]
        attributes |= {"ceil_mode": draw(st.integers(0, 1))} if pools else {}
    space = [(size - 1) * 2 + 1 + extra for size, extra in zip(kernel, each(1, 4), strict=True)]
    return attributes | {"auto_pad": auto_pad}, space


@given_on_target(
    windows(),
    st.sampled_from(["float32", "negative", "ties", "int8", "uint8", "float16"]),
    st.sampled_from([None, 0, 1]),
    examples=60,
)
def test_max_pool(target, window, kind, storage_order):
    attributes, space = window
    data = floats(2, 3, *space)
    special = {"negative": -abs(data) - 1, "ties": np.round(data)}
    data = special[kind] if kind in special else data.astype(kind) if "float" in kind else integers(kind, *data.shape)
    if kind.endswith("int8"):
        data = np.maximum(data, np.iinfo(kind).min + 1)  # ONNX Runtime never picks the lowest value's index.
    net = Net(22)
    with_indices = {} if storage_order is None else {"outputs": 2, "storage_order": storage_order}
    assert_like_runtime(net, net.MaxPool(net.feed(data), **attributes, **with_indices), target, tolerance=0)


@pytest.mark.parametrize(
    ("data", "attributes", "peaks", "indices"),
    [
        # SAME pads by the dilated extent, 3: one at each end.
        (
            [1, 5, 2, 4],
            {"kernel_shape": [2], "dilations": [2], "auto_pad": "SAME_UPPER"},
            [5, 2, 5, 2],
            [1, 2, 1, 2],
        ),
        # The third window would start in the padding, so it doesn't exist.
        ([1, 5, 2], {"kernel_shape": [2], "strides": [2], "pads": [1, 1], "ceil_mode": 1}, [1, 5], [0, 1]),
        # Padding never wins, not even against the lowest value.
        ([-np.inf, -np.inf], {"kernel_shape": [2], "pads": [1, 1]}, [-np.inf] * 3, [0, 0, 1]),
    ],
)
def test_max_pool_by_the_standards_text(target, data, attributes, peaks, indices):
    net = Net(22)
    outputs = net.MaxPool(net.feed(np.float32([[data]])), outputs=["peaks", "indices"], **attributes)
    _, actual = convert_and_run(net.model(*outputs), net.feeds, target, verify=False)
    assert_same(actual, {"peaks": np.float32([[peaks]]), "indices": np.int64([[indices]])})


@given_on_target(windows(), st.integers(0, 1))
def test_average_pool(target, window, count_include_pad):
    attributes, space = window
    net = Net(22)
    assert_like_runtime(
        net,
        net.AveragePool(net.feed(floats(2, 3, *space)), count_include_pad=count_include_pad, **attributes),
        target,
    )


@given_on_target(windows(pools=False), st.sampled_from([(1, 3, 5), (2, 2, 3), (3, 1, 1), (3, 1, 2)]), st.booleans())
def test_conv(target, window, channels, weights_are_inputs):
    (attributes, space), (groups, inputs, outputs) = window, channels
    net = Net()
    filters = floats(groups * outputs, inputs, *attributes["kernel_shape"])
    operands = (
        net.feed(floats(2, groups * inputs, *space)),
        net.feed(filters) if weights_are_inputs else filters,
    )
    assert_like_runtime(net, net.Conv(*operands, floats(groups * outputs), group=groups, **attributes), target)


@given_on_target(windows(), st.sampled_from([1, 2]), st.booleans(), st.booleans())
def test_conv_transpose(target, window, groups, extends, weights_are_inputs):
    attributes, space = window
    attributes.pop("ceil_mode", None)
    if extends and attributes["auto_pad"] == "NOTSET":
        attributes["output_padding"] = [stride - 1 for stride in attributes["strides"]]
    net = Net()
    filters = floats(2 * groups, 3, *attributes["kernel_shape"])
    operands = net.feed(floats(2, 2 * groups, *space)), net.feed(filters) if weights_are_inputs else filters
    assert_like_runtime(net, net.ConvTranspose(*operands, floats(3 * groups), group=groups, **attributes), target)


def open_windows(net, x, kernel, stride):
    """Every form of window whose padding depends on the size. ONNX Runtime pads SAME right only without dilations."""
    shape = {"kernel_shape": [kernel], "strides": [stride]}
    rounded_up = [
        {"ceil_mode": 1, "pads": pads, "dilations": [dilation]}
        for pads, dilation in (([0, 0], 1), ([1, 1], 1), ([0, kernel - 1], 1), ([kernel - 1, 1], 2))
    ]
    same = [{"auto_pad": mode} for mode in ("SAME_UPPER", "SAME_LOWER")]
    outputs = [net.Conv(x, floats(3, 2, kernel), **shape, **form) for form in same]
    for form in rounded_up + (same if stride <= kernel else []):
        outputs += net.MaxPool(x, outputs=2, **shape, **form)
        outputs += [net.AveragePool(x, count_include_pad=counts, **shape, **form) for counts in (0, 1)]
    return outputs


@pytest.mark.parametrize(
    ("kernel", "stride", "target"),
    [
        (3, 2, "tosa"),
        *(extended(kernel, stride, "tosa") for kernel, stride in ((2, 2), (2, 3), (3, 3), (3, 4), (4, 3), (5, 2))),
        *(extended(3, 2, target) for target in ("stablehlo", "hexagon", "adreno")),
    ],
)
def test_ceil_mode_and_same_padding_at_every_size_within_a_bound(kernel, stride, target, tmp_path):
    net = Net(22)
    model = net.save(tmp_path / "m.onnx", *open_windows(net, net.input("x", [1, 2, "n"]), kernel, stride))
    converters.convert(model, target, tmp_path / "out", max_dims={"n": 12}, verify=False)
    for size in range(kernel, 13):
        feeds = {"x": floats(1, 2, size) - 1}
        assert_same(converters.run(tmp_path / "out", feeds), onnx_runtime(model, feeds))
