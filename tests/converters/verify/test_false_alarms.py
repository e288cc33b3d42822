"""Right artifacts whose results differ from the reference's, for reasons that are no fault."""

import time

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto

import converters
from converters.ir import Graph, TensorType, ops, parameter
from converters.ir.builder import building
from converters.ir.types import F32, I32
from converters.verify import sampler, second_opinion
from converters.verify.comparison import default_tolerance
from converters.verify.judge import Judge, Trial, all_pass
from tests.support.checks import assert_verified, codes
from tests.support.marks import quick_on
from tests.support.models import Net, floats, integers


def verified(tmp_path, net, *outputs, target="stablehlo", **options):
    report = converters.convert(net.save(tmp_path / "m.onnx", *outputs), target, tmp_path, **options)
    assert_verified(report)
    return report


@quick_on("tosa", "stablehlo")
def test_integers_that_follow_floats(tmp_path, target):
    net = Net()
    features = net.Conv(net.input("x", [1, 3, 96, 96]), floats(8, 3, 3, 3) / 5, pads=[1] * 4)
    pixels = net.Mul(net.Add(net.Tanh(features), np.float32(1)), np.float32(127.5))
    outputs = net.Cast(pixels, to=TensorProto.UINT8), net.Round(pixels), net.Greater(pixels, np.float32(254.9999))
    report = verified(tmp_path, net, *outputs, net.ArgMax(pixels, axis=1), target=target)
    assert "boundary" in [output.explained_by for output in report.verification.outputs]


def test_a_resize_of_bytes(tmp_path, target):
    net = Net()
    y = net.Resize(net.input("x", [1, 3, 40, 30], np.uint8), "", "", [1, 3, 56, 56], mode="linear")
    (output,) = verified(tmp_path, net, y, target=target).verification.outputs
    assert (output.max_abs_error, output.explained_by) == (1, "boundary")


def test_boxes_that_are_chosen_by_scores_that_nearly_tie(tmp_path):
    net = Net()
    x = net.input("x", [2000, 64])
    scores = net.Add(net.ReduceSum(net.Softmax(x), [1], keepdims=0), np.float32(1))  # Each is 2, but for rounding.
    _, best = net.TopK(scores, [20], outputs=2)
    report = converters.convert(net.save(tmp_path / "m.onnx", net.Gather(x, best)), "stablehlo", tmp_path)
    assert report.verification.outputs[0].max_abs_error > 1
    assert codes(report) == ["not_verified"]  # It is no mismatch, and no pass either.


@given(st.integers(1, 250), st.floats(0, 1, exclude_max=True), st.sampled_from([-1, 1]))
def test_a_cast_may_cross_a_boundary_within_the_tolerance_and_no_further(whole, fraction, error):
    x = parameter(TensorType(F32, (1,)))
    with building():
        judge = Judge(Graph({"x": x}, {"y": ops.exp(x).astype(I32)}), default_tolerance([F32]))
    value = whole + fraction
    distance, allowed = 1 - fraction if error > 0 else fraction, 2e-3 * value
    trial = Trial({"x": np.log([value]).astype(F32)}, {"y": np.int32([whole])}, {"y": np.int32([whole + error])})
    if distance < 0.9 * allowed and distance > 1e-4:
        assert all_pass(judge.with_leeway(trial))
    elif 1.1 * allowed < distance < 1 - 1e-4:
        assert not all_pass(judge.with_leeway(trial))


def test_a_runtime_that_may_round_activations_is_asked_not_to(tmp_path, target):
    net = Net()
    weights, scales = integers(np.uint8, 32, 4, 16), np.abs(floats(32 * 4)) / 50
    attributes = {"K": 128, "N": 32, "bits": 4, "block_size": 32, "accuracy_level": 4, "domain": "com.microsoft"}
    y = net.MatMulNBits(net.input("x", [4, 128]), weights, scales, **attributes)
    report = verified(tmp_path, net, (y, np.float32, [4, 32]), target=target)
    assert report.verification.outputs[0].explained_by is None


def test_small_results_of_large_terms(tmp_path, target):
    """As in a language model's cache, where a few channels are thousands of times larger than the rest."""
    net, weights = Net(), floats(256, 96)
    weights[1] = -weights[0]
    x = floats(64, 256)
    x[:, :2] += 30000
    report = verified(tmp_path, net, net.MatMul(net.feed(x), weights), target=target, inputs=net.feeds)
    (output,) = report.verification.outputs
    assert output.max_abs_error == 0 or output.snr_db > 60  # On some CPUs both sides add in the same order.


def test_loss_from_a_chosen_precision_is_a_warning_with_figures(tmp_path):
    net = Net()
    x = net.Add(net.MatMul(net.input("x", [16, 64]), floats(64, 64) / 8), np.float32(80))
    logits = net.MatMul(net.LayerNormalization(net.MatMul(x, np.eye(64, dtype="f4")), floats(64)), floats(64, 10))
    report = verified(tmp_path, net, logits, target="adreno", precision="fp16", inputs={"x": floats(16, 64)})
    (output,) = report.verification.outputs
    assert (codes(report, "warning"), output.explained_by) == (["precision_loss"], "precision")
    assert 10 < output.snr_db < 40 and 0.95 < output.cosine < 1 and 0.5 < output.top1_agreement <= 1


def test_an_overflow_of_float16_fails_and_names_the_node(tmp_path):
    net = Net()
    y = net.MatMul(net.MatMul(net.feed(floats(4, 64) * 1000), floats(64, 64) * 100, name="large"), floats(64, 4))
    options = {"precision": "fp16", "inputs": net.feeds, "diagnose_seconds": 0}
    report = converters.convert(net.save(tmp_path / "m.onnx", y), "adreno", tmp_path, **options)
    assert report.verification.status == "failed"
    assert [x.node for x in report.diagnostics if x.code == "unrepresentable_value"] == ["large"]


def test_a_seeded_sample_that_overflows_a_cast_shows_nothing(tmp_path, target):
    net = Net()
    y = net.Cast(net.Mul(net.input("x", [64]), np.float32(1e8)), to=TensorProto.INT32)
    assert verified(tmp_path, net, y, target=target).verification.samples >= 3


def endless_loop(net):
    """It counts down to exactly 0, which no seeded float reaches."""
    body, _, _, state = net.body((np.int64, []), (bool, []), (np.float32, []))
    less = body.Sub(state, np.float32(1000.25))
    graph = body.graph(body.Not(body.Equal(body.Sub(less, np.float32(0.125)), np.float32(0))), less)
    return net.Loop("", np.array(True), net.input("x", []), body=graph, name="countdown"), np.float32, []


def test_a_loop_that_never_ends_on_seeded_inputs(tmp_path):
    net = Net()
    model, started = net.save(tmp_path / "m.onnx", endless_loop(net)), time.monotonic()
    report = converters.convert(model, "stablehlo", tmp_path)
    assert time.monotonic() - started < 60
    assert (report.status, report.verification.status) == ("failed", "unavailable")
    assert '"countdown"' in report.verification.reason and "--inputs" in report.diagnostics[-1].hint
    assert_verified(converters.convert(model, "stablehlo", tmp_path, inputs={"x": np.float32(3000.875)}))


def test_a_second_opinion_has_a_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(second_opinion, "SECOND_REFERENCE_SECONDS", 0.01)
    net = Net()
    y = net.MaxPool(net.input("x", [1, 8, 64, 64]), kernel_shape=[9, 9], dilations=[2, 2], auto_pad="SAME_UPPER")
    report = converters.convert(net.save(tmp_path / "m.onnx", y), "stablehlo", tmp_path, diagnose_seconds=0)
    (found,) = (x for x in report.diagnostics if x.code == "references_disagree")
    assert ("did not end within" in found.message, "`pads`" in found.hint) == (True, True)


def test_no_hint_asks_for_inputs_that_were_given(tmp_path):
    net = Net()
    model = net.save(tmp_path / "m.onnx", net.Relu(net.Sub(net.feed(floats(8)), np.float32(1e6))))
    report = converters.convert(model, "stablehlo", tmp_path, inputs=net.feeds)
    assert [(x.code, sampler.OWN_INPUTS in x.hint) for x in report.diagnostics] == [("not_verified", False)]


def test_a_half_precision_score_may_vanish_where_it_would_be_subnormal(tmp_path):
    net = Net()
    model = net.save(tmp_path / "m.onnx", net.Sigmoid(net.input("x", [64], np.float16)))
    logits = np.linspace(-13, -7, 64, dtype=np.float16)
    assert_verified(converters.convert(model, "stablehlo", tmp_path, inputs={"x": logits}))
