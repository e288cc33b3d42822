"""The rewrites that Qualcomm's schedule favours. Expected results come from ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType, quantize_dynamic

import converters
from tests.converters.importers.tflite.cases import CASES
from tests.converters.targets.test_hexagon_qnn import check, convert
from tests.support.checks import assert_verified, onnx_runtime
from tests.support.models import Net, floats
from tests.support.tflite import Tflite


def stems(net):
    """Strided convolutions of a channels-first image, as (size, stride, pads)."""
    x, forms = net.feed(floats(1, 3, 24, 36)), [(3, 2, [1] * 4), (3, 2, [0, 0, 1, 1]), (7, 2, [3] * 4), (7, 4, [3] * 4)]
    forms += [(5, 3, [0] * 4), (6, 2, [2, 1, 0, 3])]
    return [net.Conv(x, floats(8, 3, k, k), floats(8), strides=[s, s], pads=pads) for k, s, pads in forms]


def test_stems_lose_their_strides(tmp_path):
    check(net := Net(), tmp_path, *stems(net), rtol=3e-3)
    assert "stride 2" not in next((tmp_path / "out/ir").glob("*-simplify.txt")).read_text()


def test_a_quantized_stem_stays_on_integers(tmp_path):
    assert_verified(report := convert(net := Net(), tmp_path, *stems(net), quantize="int8"))
    assert {op.route for op in report.quantized_ops} == {"kernel"}


def attention(net, batch, tokens, heads, depth, masked):
    x = net.feed(floats(batch, tokens, width := heads * depth))

    def projected(seed, perm):
        dense = net.Add(
            net.MatMul(x, floats(width, width, seed=seed) / np.float32(width**0.5)), floats(width, seed=seed)
        )
        return net.Transpose(net.Reshape(dense, [batch, tokens, heads, depth]), perm=perm)

    scores = net.Div(net.MatMul(projected(1, [0, 2, 1, 3]), projected(2, [0, 2, 3, 1])), np.float32(depth**0.5))
    mixed = net.MatMul(net.Softmax(masked(scores)), projected(3, [0, 2, 1, 3]))
    return net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), [batch, tokens, width])


def test_attention_runs_head_by_head(tmp_path):
    net = Net()

    def by_window(scores):
        windows = net.Add(net.Reshape(scores, [2, 2, 3, 16, 16]), floats(2, 1, 16, 16))
        return net.Add(net.Reshape(windows, [4, 3, 16, 16]), floats(3, 16, 16))

    outputs = [
        attention(net, 1, 64, 2, 32, lambda scores: net.Add(scores, net.feed(floats(1, 1, 1, 64)))),
        attention(net, 2, 40, 4, 8, lambda scores: net.Where(np.tri(40, dtype=bool), scores, np.float32(-1e4))),
        attention(net, 4, 16, 3, 16, by_window),
    ]
    written = check(net, tmp_path, *outputs, rtol=0.01)
    assert written.count("Softmax") == 2 + 4 + 3 and "Div" not in written


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_takes_equal_values_in_order(tmp_path, largest):
    net, random = Net(), np.random.default_rng(0)
    outputs = []
    for shape, axis, count, values in (
        ((3, 300), 1, 30, 7),
        ((1, 8400), 1, 300, 500),
        ((9, 2, 4), 0, 9, 3),
        ((5,), 0, 1, 1),
    ):
        x = net.feed((random.integers(0, values, shape) - values // 2).astype("f4"))
        outputs += net.TopK(x, [count], axis=axis, largest=largest, outputs=2)
    assert check(net, tmp_path, *outputs, rtol=1e-6).count("TopK") == 12


@pytest.mark.parametrize("mode", ["CRD", "DCR"])
def test_an_upscalers_input_is_added_before_its_shuffle(tmp_path, mode):
    net = Net()
    shuffled = net.DepthToSpace(
        net.Conv(x := net.feed(floats(1, 3, 8, 12)), floats(12, 3, 1, 1)), blocksize=2, mode=mode
    )
    enlarged = net.Resize(
        x, "", np.float32([1, 1, 2, 2]), coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )
    assert "Resize" not in check(net, tmp_path, net.Add(enlarged, shuffled), rtol=3e-3)


def test_a_padded_average_stays_whole_only_where_the_htp_gets_it_right(tmp_path):
    net, whole = Net(), [(1, 32, 3, 3), (1, 40, 17, 33), (1, 96, 7, 9)]
    shapes, pads = [*whole, (2, 32, 17, 33), (1, 3, 17, 33)], {"kernel_shape": [3, 3], "pads": [1] * 4}
    outputs = [net.AveragePool(net.feed(floats(*shape) + 1), **pads) for shape in shapes]
    outputs.append(net.AveragePool(net.feed(floats(1, 32, 7, 9) + 1), count_include_pad=1, **pads))
    assert check(net, tmp_path, *outputs, rtol=3e-3).count("AveragePool") == len(whole)


@pytest.mark.parametrize(("weight_type", "per_channel"), [("QInt8", True), ("QUInt8", False), ("QUInt8", True)])
def test_a_dynamically_quantized_file_runs_in_float(tmp_path, weight_type, per_channel):
    net = Net()
    image = net.Relu(net.Conv(net.feed(floats(1, 8, 10, 10)), floats(16, 8, 3, 3) / 8, floats(16), pads=[1] * 4))
    hidden = net.Tanh(net.MatMul(net.Reshape(image, [1, 16, 100]), floats(100, 48) / 10 + np.float32(0.02)))
    net.save(tmp_path / "float.onnx", net.MatMul(hidden, floats(48, 24)))
    quantize_dynamic(
        tmp_path / "float.onnx",
        model := tmp_path / "m.onnx",
        per_channel=per_channel,
        weight_type=QuantType[weight_type],
    )
    assert_verified(converters.convert(model, "hexagon", tmp_path / "out", backend="qnn", inputs=net.feeds))
    written = {node.op_type for node in onnx.load(tmp_path / "out/model.qnn.onnx").graph.node}
    assert written.isdisjoint({"ReduceMax", "Round", "QuantizeLinear"})
    (got,), (want,) = converters.run(tmp_path / "out", net.feeds).values(), onnx_runtime(model, net.feeds).values()
    np.testing.assert_allclose(got, want, atol=0.03 * np.abs(want).max())


@pytest.mark.parametrize("case", ["hybrid_products", "hybrid_convolutions"])
def test_hybrid_tflite_layers_run_in_float(tmp_path, case):
    (net := Tflite()).returns(*CASES[f"{case}-float32"](net))
    (model := tmp_path / "m.tflite").write_bytes(net.content())
    assert_verified(converters.convert(model, "hexagon", tmp_path / "out", backend="qnn"))
    assert "ReduceMax" not in {node.op_type for node in onnx.load(tmp_path / "out/model.qnn.onnx").graph.node}
