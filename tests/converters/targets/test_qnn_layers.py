"""Layers that reach Qualcomm's compiler whole, and the forms that don't. Expected values are ONNX Runtime's."""

from collections import Counter

import numpy as np
import onnx
import pytest

from converters.targets.qnn.layers import UPSAMPLING_FACTORS
from tests.converters.targets.test_qnn_miscompiles import QdqNet, assert_close, results, routes, samples_like
from tests.support.marks import extended
from tests.support.models import Net, floats

F = np.float32
WIDTHS = [(None, 55), ("uint8", 25), ("uint16", 55)]


def delivered(folder):
    return Counter(node.op_type for node in onnx.load(folder / "out/model.qnn.onnx").graph.node)


def nearest(net, x, sizes, **modes):
    modes = modes or {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return net.Resize(x, "", "", sizes, mode="nearest", **modes)


@pytest.mark.extended
@pytest.mark.parametrize("dtype", [None, "uint8", "uint16"])
def test_upsampling_by_each_factor_is_one_resize(tmp_path, dtype):
    net = QdqNet(dtype)
    outputs = [nearest(net, net.tensor(1, 3, 2, 201), [1, 3, 4, 201 * n]) for n in UPSAMPLING_FACTORS]
    outputs += [nearest(net, net.tensor(2, 3, 101, 2), [2, 3, 101 * n, 2]) for n in UPSAMPLING_FACTORS[1:]]
    outputs.append(nearest(net, net.tensor(1, 5, 7, 3), [1, 10, 21, 3], nearest_mode="round_prefer_floor"))
    _, pairs = results(net, tmp_path, *map(net.rounded, outputs))
    for got, want in pairs.values():
        np.testing.assert_allclose(got, want, atol=0.05 if dtype == "uint8" else 0.005)
    assert delivered(tmp_path)["Resize"] == len(outputs)


@pytest.mark.parametrize(("dtype", "least_db"), WIDTHS)
def test_prelu_depth_to_space_and_grid_sample_stay_whole(tmp_path, dtype, least_db):
    net = QdqNet(dtype)
    blocks = net.Transpose(net.Reshape(net.tensor(1, 5, 7, 12), [1, 5, 7, 2, 2, 3]), perm=[0, 1, 3, 2, 4, 5])
    step = F(0.04 if dtype == "uint8" else 1 / 32)  # Rounding a coordinate would swamp the layer's own error.
    points = net.rounded(net.feed(np.round(floats(2, 7, 4, 2) * 20) * step))
    outputs = [
        net.PRelu(net.rounded(net.Conv(net.tensor(1, 4, 6, 8), net.filters(8, 4, 1, 1))), floats(8, 1, 1) / 2),
        net.PRelu(net.tensor(3, 40), floats(40) / 3),
        *(net.DepthToSpace(net.tensor(2, 18, 5, 7), blocksize=3, mode=mode) for mode in ("DCR", "CRD")),
        net.Reshape(blocks, [1, 10, 14, 3]),
        net.GridSample(net.tensor(2, 5, 6, 9), points),
        net.GridSample(net.tensor(2, 5, 1, 9), points, padding_mode="border", align_corners=1),
    ]
    assert_close(results(net, tmp_path, *map(net.rounded, outputs))[1], least_db)
    found = delivered(tmp_path)
    assert (found["PRelu"], found["DepthToSpace"], found["GridSample"], found["Gather"]) == (2, 3, 2, 0)


def test_other_forms_of_those_layers_are_written_out(tmp_path):
    net = QdqNet(None)
    shuffled = net.Transpose(net.Reshape(net.tensor(1, 12, 5, 7), [1, 3, 2, 2, 5, 7]), perm=[0, 1, 4, 3, 5, 2])
    outputs = [
        nearest(net, net.tensor(1, 3, 4, 5), [1, 3, 9, 13]),
        nearest(net, net.tensor(1, 3, 4, 5), [1, 3, 12, 15], coordinate_transformation_mode="align_corners"),
        net.Reshape(shuffled, [1, 3, 10, 14]),
        net.PRelu(net.tensor(3, 8), net.tensor(8)),
        net.GridSample(
            net.tensor(1, 2, 6, 9), net.feed(np.round(floats(1, 3, 4, 2) * 32) / 32), padding_mode="reflection"
        ),
    ]
    assert_close(results(net, tmp_path, *outputs)[1], 55)
    assert not {"Resize", "DepthToSpace", "PRelu", "GridSample"} & set(delivered(tmp_path))


def test_instance_and_group_norms_over_the_range_of_float16(tmp_path):
    net, outputs = Net(), []

    def group_norm(x, batch=1):
        groups = net.InstanceNormalization(net.Reshape(x, [batch, 4, -1]), np.ones(4, F), np.zeros(4, F))
        return net.Reshape(groups, [batch, 32, 20, 12])

    for gain, offset in (1, 0), (5000, 0), (1, 30):
        x = net.feed((floats(1, 32, 20, 12) * gain + offset).astype(np.float16).astype(F))
        y = group_norm(net.Conv(x, np.eye(32, dtype=F)[::-1].reshape(32, 32, 1, 1)))
        outputs.append(net.Add(net.Mul(y, floats(32, 1, 1)), floats(32, 1, 1, seed=1)) if offset else y)
        outputs.append(net.InstanceNormalization(x, floats(32), floats(32, seed=1)))
    outputs += [group_norm(x), group_norm(net.Abs(net.feed(floats(2, 32, 20, 12))), batch=2)]
    assert_close(results(net, tmp_path, *outputs)[1], 55)
    found = delivered(tmp_path)
    assert (found["InstanceNormalization"], found["LayerNormalization"]) == (6, 2)


@pytest.mark.parametrize("soc", ["SM8650", extended("SA8295"), extended("SM8450"), extended("SM8850")])
def test_rms_norms_over_the_range_of_float16(soc, tmp_path):
    net, outputs = Net(23), []
    for shape, size in ((1, 1, 96), 1e-4), ((2, 5, 64), 1), ((7, 37), 12000):
        x = net.feed((floats(*shape) * size).astype(np.float16).astype(F))
        outputs.append(net.RMSNormalization(net.Neg(x), floats(shape[-1]), epsilon=1e-6))
    assert_close(results(net, tmp_path, *outputs, soc=soc)[1], 55)
    assert (delivered(tmp_path)["SimplifiedLayerNormalization"], delivered(tmp_path)["Div"]) == (3, 0)


def test_rms_norms_of_narrow_heads_are_written_out(tmp_path):
    net = Net(23)
    product = net.MatMul(net.feed(floats(1, 32, 64)), floats(64, 64) / 8)
    norms = [net.RMSNormalization(net.Reshape(product, shape), floats(16)) for shape in ([1, 32, 4, 16], [32, 4, 16])]
    assert_close(results(net, tmp_path, *(net.Mul(x, floats(32, 4, 16)) for x in norms))[1], 50)


def test_attention_has_no_pass_for_its_scale_or_its_test_for_nan(tmp_path):
    net = Net()
    x = net.feed(floats(2, 10, 32))

    def heads(seed, perm):
        y = net.Add(net.MatMul(x, floats(32, 32, seed=seed) / 6), floats(32, seed=seed))
        return net.Transpose(net.Reshape(y, [2, 10, 4, 8]), perm=perm)

    weights = net.Softmax(net.MatMul(net.Mul(heads(0, [0, 2, 1, 3]), F(8**-0.5)), heads(1, [0, 2, 3, 1])))
    y = net.MatMul(net.Where(net.IsNaN(weights), F(0), weights), heads(2, [0, 2, 1, 3]))
    assert_close(results(net, tmp_path, y)[1], 50)
    assert not {"Mul", "Where"} & set(delivered(tmp_path))


def test_a_small_scale_is_not_folded_into_weights_that_it_would_flush_to_zero(tmp_path):
    net = Net()
    y = net.Add(net.MatMul(net.feed(floats(4, 64) * 1000), floats(64, 32) / 1000), floats(32))
    y = net.Mul(y, np.full(32, 2e-4, F))
    assert_close(results(net, tmp_path, y)[1], 55)


def test_a_bias_and_an_activation_run_inside_their_product(tmp_path):
    net = Net()
    hidden = net.Gelu(net.Add(net.MatMul(net.feed(floats(1, 64, 32)), floats(32, 256) / 6, name="up"), floats(256)))
    report, pairs = results(net, tmp_path, net.MatMul(hidden, floats(256, 32), name="down"))
    assert_close(pairs, 45)
    assert len([node for node in report.cost.nodes if node.node != "down" and node.value >= 64 * 256 * 2]) == 1


@pytest.mark.parametrize("mode", ["int8", "w8a16"])
def test_a_quantized_layer_norm_without_a_bias(tmp_path, mode):
    net = Net()
    y = net.MatMul(net.LayerNormalization(net.feed(floats(1, 5, 32)), np.ones(32, F)), floats(32, 8))
    report, pairs = results(net, tmp_path, y, quantize=mode, inputs=samples_like(net))
    assert_close(pairs, 30)
    assert routes(report) == {"kernel"}


def test_quantized_tensors_of_rank_6_inside_a_model(tmp_path):
    net = QdqNet("uint8")
    wide = net.rounded(net.Reshape(net.tensor(2, 3, 8, 10), [2, 3, 2, 4, 5, 2]))
    moved = net.rounded(net.Transpose(wide, perm=[0, 2, 1, 4, 3, 5]))
    y = net.rounded(net.Add(moved, net.rounded(net.Reshape(net.tensor(2, 4), [1, 2, 1, 1, 4, 1]))))
    report, pairs = results(net, tmp_path, net.rounded(net.Reshape(y, [12, 40])))
    assert_close(pairs, 25)
    assert routes(report) == {"kernel"}
