"""TFLite_Detection_PostProcess against LiteRT."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import converters
from tests.support.checks import assert_verified
from tests.support.tflite import FLOAT, Kind, Tflite

OPTIONS = {"max_detections": 8, "max_classes_per_detection": 1, "num_classes": 3, "nms_iou_threshold": 0.3}
OPTIONS |= {"nms_score_threshold": 0.6, "y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0}


def detector(seed=0, boxes=40, is_quantized=False, background=1, **options):
    """The quantized one has many equal scores."""
    net = Tflite(seed)
    kinds = [Kind("uint8", 0.05, 128), Kind("uint8", 1 / 256), Kind("uint8", 1 / 256)] if is_quantized else [FLOAT] * 3
    anchors = net.random.uniform(0.2, 0.8, (boxes, 4)).astype(np.float32)
    offsets, scores = (
        net.input("offsets", [1, boxes, 4], kinds[0]),
        net.input("scores", [1, boxes, 3 + background], kinds[1]),
    )
    if is_quantized:
        anchors, net.feeds[scores.index] = (anchors * 256).astype(np.uint8), net.feeds[scores.index] & 0xF0
        if options.get("max_classes_per_detection", 1) > 1:  # LiteRT's order of one box's equal classes is unstable.
            net.feeds[scores.index] |= np.arange(3 + background, dtype=np.uint8)
    operands = offsets, scores, net.constant(anchors, kinds[2])
    return net, net.op("TFLite_Detection_PostProcess", *operands, out=[FLOAT] * 4, custom=True, **OPTIONS | options)


def assert_like_litert(net, outputs, target, folder, rows_each=1, **options):
    report = converters.convert(net.save(folder / "m.tflite", *outputs), target, folder / "out", **options)
    assert report.errors == []
    *expected, count = net.expected().values()
    *actual, own_count = converters.run(folder / "out", net.inputs).values()
    assert own_count == count
    used = int(count[0]) * rows_each
    for got, want in zip(actual, expected, strict=True):
        assert got.shape == want.shape and not got[:, used:].any()
        np.testing.assert_allclose(got[:, :used], want[:, :used], atol=1e-5)
    return report


@pytest.mark.extended
@given(
    st.integers(0, 999), st.sampled_from([2, 40]), st.booleans(), st.integers(0, 1), st.booleans(), st.integers(1, 2)
)
def test_any_options(tmp_path_factory, seed, boxes, is_quantized, background, is_regular, each):
    options = {"use_regular_nms": is_regular, "max_classes_per_detection": each, "detections_per_class": 2 * each}
    net, outputs = detector(seed, boxes, is_quantized, background, **options)
    assert_like_litert(
        net, outputs, "stablehlo", tmp_path_factory.mktemp("ssd"), 1 if is_regular else each, verify=False
    )


@pytest.mark.parametrize("is_regular", [False, True])
def test_on_each_target(target, is_regular, tmp_path):
    net, outputs = detector(is_quantized=not is_regular, use_regular_nms=is_regular, max_detections=30)
    assert_verified(assert_like_litert(net, outputs, target, tmp_path))


@given(st.integers(0, 200), st.integers(0, 255))
def test_damaged_options_are_no_internal_error(tmp_path_factory, place, byte):
    (net, outputs), folder = detector(), tmp_path_factory.mktemp("ssd")
    options = net.graph.operators[0].customOptions
    options[-1 - place % len(options)] = byte
    report = converters.convert(
        net.save(folder / "m.tflite", *outputs, runs=False), "stablehlo", folder / "out", verify=False
    )
    assert "internal_error" not in [found.code for found in report.errors]
