import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

import converters
from tests.support.checks import assert_same, assert_verified, codes, convert_and_run, onnx_runtime
from tests.support.models import Net, floats
from tests.support.servers import lowerdeck

BF16 = np.dtype(ml_dtypes.bfloat16)


@pytest.fixture
def detector(tmp_path):
    net = Net()
    scaled = net.Div(net.Cast(net.input("pixels", ["n", 3, 8, 8], np.uint8), to=1), np.float32(255), name="scale")
    features = net.Conv(scaled, floats(5, 3, 3, 3), name="backbone")
    boxes = net.Transpose(net.Reshape(net.Slice(features, [0], [4], [1]), [0, 4, -1]), perm=[0, 2, 1], name="boxes")
    scores = net.Sigmoid(net.Reshape(net.Slice(features, [4], [5], [1]), [0, 1, -1]), name="scores")
    kept = net.NonMaxSuppression(boxes, scores, [10], net.input("overlap", [1]), name="nms")
    onnx.save(net.model(kept), tmp_path / "m.onnx", save_as_external_data=True, location="w", size_threshold=100)
    return tmp_path / "m.onnx"


def test_a_detector_converts_without_its_pre_and_post_processing(detector, tmp_path, target):
    cut = {"cut_inputs": ["scale_0"], "cut_outputs": "scores_0,boxes_0"}
    report = converters.convert(detector, target, tmp_path / "out", dims={"n": 2}, **cut)
    assert_verified(report)
    assert [(x.name, x.shape, x.dtype) for x in report.inputs] == [("scale_0", [2, 3, 8, 8], "float32")]
    whole, pixels = onnx.load(detector), np.abs(floats(2, 3, 8, 8) * 50).astype(np.uint8)
    del whole.graph.output[:]
    whole.graph.output.extend(onnx.helper.make_empty_tensor_value_info(x) for x in ("scores_0", "boxes_0"))
    expected = onnx_runtime(whole, {"pixels": pixels, "overlap": np.ones(1, np.float32)})
    assert_same(converters.run(tmp_path / "out", {"scale_0": pixels / np.float32(255)}), expected)


@pytest.mark.parametrize(
    ("cut", "words"),
    [
        ({"cut_outputs": ["score_0"]}, 'Did you mean "scores_0"'),
        ({"cut_outputs": ["boxes"]}, "gives ['boxes_0']"),
        ({"cut_inputs": ["scores_0"], "cut_outputs": ["boxes_0"]}, "no output depends"),
    ],
)
def test_a_wrong_cut_says_what_to_name(detector, tmp_path, cut, words):
    (found,) = converters.convert(detector, "tosa", tmp_path / "out", **cut).errors
    assert (found.code, words in str(found)) == ("invalid_option", True)


def test_a_cut_model_can_be_quantized(detector, tmp_path):
    cut = {"cut_inputs": ["scale_0"], "cut_outputs": ["backbone_0"], "inputs": {"scale_0": floats(4, 3, 8, 8)}}
    assert_verified(converters.convert(detector, "tosa", tmp_path / "out", quantize="int8", **cut))


def test_stale_shapes_and_dimensions_without_names(target, tmp_path):
    net = Net(11)
    hidden = net.Relu(net.MatMul(net.input("x", [-1, None, 4]), floats(4, 6)))
    model = net.model((net.Softmax(hidden), np.float32, [1, 7, 9, 9]))
    model.graph.value_info.append(onnx.helper.make_tensor_value_info(hidden, TensorProto.FLOAT, [1, 7, 5]))
    onnx.save(model, tmp_path / "m.onnx")
    report = converters.convert(tmp_path / "m.onnx", target, tmp_path, input_shapes={"x": [2, 3, 4]})
    assert_verified(report)
    assert report.outputs[0].shape == [2, 3, 6]


def test_rounding_to_bfloat16_is_exact(target):
    ties = ((np.arange(0x0100, 0x7F80, 37, dtype=np.uint32) << 16) + 0x8000).view(np.float32)
    special = [0, np.inf, np.nan, 3.39e38, 3.4e38, 1, 1.0039, 255.5]
    x = np.concatenate([ties, np.nextafter(ties, 0), -ties, floats(500) * 99, special], dtype=np.float32)
    net = Net()
    y = net.Cast(net.Cast(net.feed(x), to=TensorProto.BFLOAT16), to=TensorProto.FLOAT)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(
            convert_and_run(net.model(y), net.feeds, target)[1][y], x.astype(BF16).astype("f")
        )


def test_a_bfloat16_model_keeps_its_interface(target, tmp_path):
    net, x = Net(22), floats(3, 8).astype(BF16)
    y = net.Tanh(net.Add(net.Mul(net.feed(x), floats(3, 8, seed=1).astype(BF16)), np.array(0.5, BF16)))
    onnx.save(model := net.model((y, BF16, [3, 8])), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=40)
    report = converters.convert(tmp_path / "m.onnx", target, tmp_path / "out")
    assert_verified(report)
    assert [(info.dtype, info.artifact_dtype) for info in (*report.inputs, *report.outputs)] == [
        ("bfloat16", "float32")
    ] * 2
    assert "narrowed_type" in codes(report, "warning")
    actual = converters.run(tmp_path / "out", net.feeds)[y]
    (expected,) = ReferenceEvaluator(onnx.load(tmp_path / "m.onnx")).run(None, net.feeds)  # It computes in bfloat16.
    assert (actual.dtype, model.graph.output[0].type.tensor_type.elem_type) == (BF16, TensorProto.BFLOAT16)
    np.testing.assert_allclose(actual.astype("f"), expected.astype("f"), atol=2**-7)
    if target == "tosa":
        np.savez(tmp_path / "in.npz", **net.feeds)
        assert (
            lowerdeck(
                "run", tmp_path / "out", "--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "y.npz"
            ).returncode
            == 0
        )
        np.testing.assert_array_equal(np.load(tmp_path / "y.npz")[y], actual.astype("f"))
