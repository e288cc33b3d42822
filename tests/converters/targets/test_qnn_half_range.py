"""Qualcomm's emulation computes floats as float16. Expected values are ONNX Runtime's, over that whole range."""

import numpy as np
import onnx
import pytest

import converters
from converters.engines.hexagon.qnn import QnnEngine
from converters.targets.qnn import legality
from tests.support.checks import assert_verified, codes, onnx_runtime, snr_db
from tests.support.half_range import OPERATORS, wrong_elements
from tests.support.marks import extended
from tests.support.models import Net, floats

F = np.float32


def convert(net, folder, *outputs, **options):
    return converters.convert(
        net.save(folder / "m.onnx", *outputs), "hexagon", folder / "out", backend="qnn", **options
    )


def delivered_ops(folder):
    return [node.op_type for node in onnx.load(folder / "out/model.qnn.onnx").graph.node]


# One for each guard, and for each kind of formula.
QUICK = {
    "Div",
    "Elu",
    "Exp",
    "Floor of Div",
    "Gelu after Conv",
    "LayerNormalization",
    "Mish",
    "Mul by 1e+06",
    "Pow of -2",
}
QUICK |= {"Pow with base 0.5", "ReduceL2", "Sigmoid", "SiLU after Conv", "Softmax", "the least of a Reciprocal"}


@pytest.mark.parametrize("name", [name if name in QUICK else extended(name) for name in OPERATORS])
def test_an_operator_is_right_wherever_its_result_is_a_float16(tmp_path, name):
    *inputs, got, want = wrong_elements(name, tmp_path, backend="qnn")
    assert not got.size, f"{got.size} wrong, such as {got[0]} for {want[0]} at {[x[0] for x in inputs]}"


@pytest.mark.parametrize(
    ("build", "want"),
    [
        (lambda n: n.Sigmoid(n.Mul(n.feed(F([0, 400, 500, 900])), F(0.02))), [0.5, 0.9997, 1, 1]),
        (lambda n: n.Elu(n.feed(F([-1, -50, -100, -300]))), [-0.632, -1, -1, -1]),
        (lambda n: n.Div(n.feed(F([16384, -8192, 1000, 0])), F(32768)), [0.5, -0.25, 0.0305, 0]),
    ],
    ids=["a confident score", "Elu far below zero", "audio scaling, whose seeded results are subnormal"],
)
def test_it_passes_on_seeded_inputs_and_is_right_on_others(tmp_path, build, want):
    net = Net()
    assert_verified(convert(net, tmp_path, build(net)))
    (got,) = converters.run(tmp_path / "out", net.feeds).values()
    np.testing.assert_allclose(got, want, atol=1e-3)


def test_a_guard_is_left_out_where_ranges_prove_it_needless(tmp_path):
    net = Net()
    power = net.Exp(net.Tanh(net.feed(floats(8))))
    assert_verified(convert(net, tmp_path, net.Div(net.feed(floats(8)), power)))
    assert delivered_ops(tmp_path) == ["Tanh", "Exp", "Div"]


def test_a_model_that_needs_a_guard_is_not_compiled_as_it_is_written(monkeypatch, tmp_path):
    monkeypatch.setattr(legality, "highest_rank", lambda op: -1)
    net = Net()
    assert codes(convert(net, tmp_path, net.Exp(net.feed(floats(8))))) == ["not_legalizable"]


def test_a_constant_beyond_float16_is_refused_where_its_size_matters(tmp_path):
    net = Net()
    x = net.feed(floats(8))
    report = convert(net, tmp_path, net.Where(net.Greater(x, F(5000)), F(1e6), x, name="rare"))
    assert [(found.code, found.node) for found in report.errors] == [("float16_range", "rare")]

    nearest = net.ReduceMin(net.Where(net.Greater(x, F(0)), x, F(1e6)))
    assert_verified(convert(net, tmp_path, nearest, inputs=net.feeds))


@pytest.mark.parametrize(("target", "options"), [("hexagon", {"backend": "qnn"}), ("adreno", {"precision": "fp16"})])
def test_a_small_scale_is_not_folded_into_weights_that_float16_would_lose(target, options, tmp_path):
    net, weights = Net(), floats(64, 32, seed=1) / 200
    x = floats(4, 64) * 1000
    path = net.save(tmp_path / "m.onnx", net.Mul(net.MatMul(net.feed(x), weights), F(1e-4)))
    assert_verified(converters.convert(path, target, tmp_path / "out", inputs=net.feeds, **options))
    (actual,) = converters.run(tmp_path / "out", net.feeds).values()
    assert snr_db(actual, x @ weights * 1e-4) > 50


def test_the_chips_coarse_tables_are_told_from_a_fault(monkeypatch, tmp_path):
    """Fused into a convolution, SiLU is off by up to 0.02, and the layers after it amplify that."""
    net = Net()
    x = net.feed(floats(1, 32, 8, 8))
    for seed in range(4):
        y = net.Conv(x, floats(32, 32, 1, 1, seed=seed) * (1 if seed else 0.2), np.full(32, -3, F))
        x = net.Mul(y, net.Sigmoid(y))
    assert_verified(report := convert(net, tmp_path, x, inputs=net.feeds))
    assert codes(report, "warning") == ["precision_loss"]
    (got,), (want,) = (
        converters.run(tmp_path / "out", net.feeds).values(),
        onnx_runtime(tmp_path / "m.onnx", net.feeds).values(),
    )
    np.testing.assert_allclose(got, want, atol=0.1 * np.abs(want).max())

    monkeypatch.setattr(QnnEngine, "curve_error", lambda self, op: 0)  # Float16 alone does not explain that error.
    assert "verification_mismatch" in codes(convert(net, tmp_path, x, inputs=net.feeds))
