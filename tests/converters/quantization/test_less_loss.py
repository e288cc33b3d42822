"""Error feedback, evened channels and a language model's loss. Each loss is measured again on ONNX Runtime."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import converters
from converters.engines.onnx.observing import Moments, Patches
from converters.ir.ops import Window
from converters.quantizer.block_rounding import in_blocks
from converters.quantizer.error_feedback import rounded_with_feedback
from converters.quantizer.planner import Planner
from converters.quantizer.search import TRIALS_FOR_REPORT
from converters.verify.figures import Sums
from tests.converters.quantization.test_quantizer import delivered_and_float, dense, quantize
from tests.support.checks import assert_verified, codes, snr_db
from tests.support.decoders import decoder, runtime_logits
from tests.support.marks import extended, quick_on
from tests.support.models import Net, floats

LANGUAGE = {"llm": True, "context_length": 32, "prefill_chunk": 4}


def net_with(**shapes):
    net = Net()
    for name, shape in shapes.items():
        net.input(name, list(shape))
    return net


def correlated(rows, depth, seed):
    return floats(rows, 4, seed=seed) @ floats(4, depth, seed=99) + floats(rows, depth, seed=seed + 1) / 10


def moments_of(rows):
    (moments := Moments([], 0)).add(rows[None])
    return moments


@given(st.integers(0, 1000), st.integers(24, 150), st.sampled_from([7, 127]))
def test_feedback_halves_the_error_on_other_rows(seed, depth, limit):
    weights = floats(9, depth, seed=seed)
    scales = np.abs(weights).max(1, keepdims=True) / limit
    stored = rounded_with_feedback(weights[None], scales, (-limit, limit), moments_of(correlated(2000, depth, 1)))[0]
    assert (stored == np.rint(stored)).all() and np.abs(stored).max() <= limit
    ours, nearest = (correlated(200, depth, 5) @ (x * scales - weights).T for x in (stored, np.rint(weights / scales)))
    assert np.square(ours).sum() < np.square(nearest).sum() / 2


@pytest.mark.parametrize("value", [0, np.nan, 1e-30])
def test_inputs_that_tell_nothing_give_the_nearest_values(value):
    weights, moments = floats(1, 3, 40) * 20, moments_of(np.full((50, 40), value, np.float32))
    np.testing.assert_array_equal(rounded_with_feedback(weights, np.float32(1), (-127, 127), moments), np.rint(weights))


def test_the_rows_of_a_convolution_are_its_windows():
    image = floats(1, 5, 5, 4)
    rows = Patches(Window.plain((2, 3)), groups=2).some_of(image, 100, np.random.default_rng(0))
    assert rows.shape == (2, 12, 12)
    np.testing.assert_array_equal(rows[1, 4], image[0, 1:3, 1:4, 2:].ravel())


@given(st.integers(0, 1000), st.sampled_from([4, 8]))
def test_scales_fit_in_float16(seed, bits):
    _, scales = in_blocks(floats(5, 96, seed=seed), bits)
    np.testing.assert_array_equal(scales.astype(np.float16), scales)


def uneven_channels(activation):
    """Two channels are 300 times as large as the others, and are read with weights that are as much smaller."""
    sizes = np.float32([300, 1, 1, 1, 1, 300, 1, 1])[:, None, None, None]
    net = net_with(x=(1, 3, 6, 6))
    hidden = activation(net, net.Conv("x", floats(8, 3, 1, 1) * sizes, name="first"))
    spread = net.Conv(hidden, floats(8, 1, 3, 3, seed=1), group=8, pads=[1] * 4, name="depthwise")
    return net, net.Conv(spread, floats(4, 8, 1, 1, seed=2) / sizes.reshape(1, 8, 1, 1), name="last")


@quick_on("tosa")
@pytest.mark.parametrize(
    "activation", [lambda net, x: net.Relu(x), lambda net, x: net.Mul(x, net.Sigmoid(x))], ids=["relu", "silu"]
)
def test_a_few_large_channels_do_not_drown_the_others(activation, target, tmp_path):
    model, report = quantize(*uneven_channels(activation), tmp_path, {"x": floats(40, 3, 6, 6)}, target)
    assert_verified(report)
    assert report.quantization.work["int8"] == 1
    assert snr_db(*delivered_and_float(model, tmp_path / "out", {"x": floats(2, 3, 6, 6, seed=7)})) > 20


def test_features_of_unlike_ranges_that_a_concat_joins(tmp_path):
    net, sizes = net_with(x=(1, 4), z=(1, 4)), np.float32([1] * 4 + [1e-3] * 4)[:, None]
    y = net.MatMul(net.Concat("x", "z", axis=1), floats(8, 8) * sizes)

    def samples(count, seed):
        return {"x": floats(count, 4, seed=seed), "z": floats(count, 4, seed=seed + 1) * 1000}

    model, report = quantize(net, y, tmp_path, samples(100, 1), quantize="auto")
    assert_verified(report)
    assert snr_db(*delivered_and_float(model, tmp_path / "out", samples(3, 5))) > 25


@pytest.mark.extended
def test_a_deep_model_is_ranked_by_a_bounded_number_of_trials(tmp_path):
    net, x = net_with(x=(1, 8)), "x"
    for number in range(30):
        x = net.Add(x, net.Mul(net.Tanh(dense(net, x, 8, 8, f"dense{number}", number)), np.float32(0.1)))
    done = quantize(net, x, tmp_path, {"x": floats(20, 8)}, verify=False, min_snr_db=0)[1].quantization
    assert 0 < sum(layer.snr_db is not None for layer in done.layers) <= TRIALS_FOR_REPORT < len(done.layers)


def test_a_layer_that_keep_float_names_raises_no_warning(tmp_path):
    net = net_with(x=(1, 16))
    y = dense(net, net.Relu(dense(net, net.Relu(dense(net, "x", 16, 16, "a")), 16, 16, "b", 1)), 16, 8, "c", 2)
    _, report = quantize(net, y, tmp_path, {"x": floats(40, 16)}, keep_float=["b"])
    assert_verified(report)
    assert not report.diagnostics


def test_w4_counts_the_work_that_stays_float(tmp_path):
    net = net_with(x=(1, 64, 1, 1))
    y = net.MatMul(net.Flatten(net.Conv("x", floats(64, 64, 1, 1), np.zeros(64, np.float32))), floats(64, 64, seed=1))
    work = quantize(net, y, tmp_path, None, "stablehlo", "w4")[1].quantization.work
    assert (work["int4"], work["float"]) == (0.5, 0.5)


def test_w4_makes_use_of_samples(tmp_path):
    def reached(samples):
        net = net_with(x=(1, 16, 64))
        model, report = quantize(net, net.MatMul("x", floats(64, 32)), tmp_path, samples, "stablehlo", "w4")
        assert_verified(report)
        return snr_db(*delivered_and_float(model, tmp_path / "out", {"x": correlated(16, 64, 5)[None]}))

    assert reached({"x": correlated(16 * 32, 64, 1).reshape(32, 16, 64)}) > reached(None) + 6


def divergence(model, quantized, tokens):
    logits = (runtime_logits(path, tokens)[:-1].astype(float) for path in (model, quantized))
    want, got = (x - np.log(np.exp(x).sum(-1, keepdims=True)) for x in logits)
    return (np.exp(want) * (want - got)).sum(-1).mean(), np.exp(-got[range(len(got)), tokens[1:]].mean())


def test_a_language_models_loss_is_its_divergence_on_held_out_prompts(tmp_path):
    model, text = decoder(tmp_path, bits=None), np.random.default_rng(0).integers(101, size=80).tolist()
    inputs = {"input_ids": np.array([text] * 16)}
    report = converters.convert(model, "stablehlo", out := tmp_path / "out", inputs=inputs, llm=True, quantize="w4")
    assert_verified(report)
    stated = report.quantization_loss[0].text
    assert (stated.text, stated.tokens) == ("held-out prompts", 4 * 79)
    assert (stated.kl, stated.perplexity) == pytest.approx(divergence(model, out / "model.quantized.onnx", text), 0.01)


@pytest.mark.extended
@pytest.mark.parametrize("target", ["hexagon", extended("adreno"), extended("stablehlo")])
def test_auto_gives_some_matrices_8_bits_to_meet_max_kl(target, tmp_path):
    model = decoder(tmp_path, bits=None)

    def convert(**options):
        return converters.convert(model, target, tmp_path / "out", **LANGUAGE, **options)

    refused = convert(quantize="w4", max_kl=1e-9)
    assert codes(refused) == ["quantization_loss"] and "perplexity" in refused.errors[0].message
    goal = refused.quantization_loss[0].text.kl / 2
    assert_verified(report := convert(quantize="auto", max_kl=goal))
    assert report.quantization_loss[0].text.kl <= goal
    assert {"int4", "int8"} <= {layer.precision for layer in report.quantization.layers}


def test_the_figures_of_many_results_take_the_memory_of_one():
    actual, expected = floats(100_000), floats(100_000, seed=1)
    tracemalloc.start()
    sums, (_, peak) = Sums.of([(actual, expected)] * 100), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 30 * actual.nbytes
    assert sums.snr_db == pytest.approx(snr_db(actual, expected), abs=0.01)


def test_a_model_that_loses_little_is_not_evened_and_its_trials_leave_no_trace(tmp_path, monkeypatch):
    """A trial with the nearest weights must not leave its bias corrections to the weights that get error feedback."""
    net, gains = net_with(x=(1, 48)), np.float32([2, *[1] * 31])
    y = net.Gemm(net.Relu(net.Gemm("x", floats(48, 32) * gains, floats(32))), floats(32, 8), floats(8))
    samples = {"x": correlated(200, 48, 1) / 4 + 1}
    assert quantize(net, y, tmp_path, samples, verify=False)[1].quantization.snr_db > 30
    usual = (tmp_path / "out/model.quantized.onnx").read_bytes()
    monkeypatch.setattr(Planner, "_evened_plan", Planner._first_plan)
    quantize(net, y, tmp_path, samples, verify=False)
    assert (tmp_path / "out/model.quantized.onnx").read_bytes() == usual


def test_sixteen_bit_depthwise_layers_are_not_left_to_xlas_convolution(tmp_path):
    net = net_with(x=(1, 8, 6, 6))
    y = net.Conv("x", floats(8, 1, 3, 3), floats(8), group=8, pads=[1] * 4, strides=[2, 2])
    model, samples = net.save(tmp_path / "m.onnx", y), {"x": floats(8, 8, 6, 6)}
    assert_verified(converters.convert(model, "stablehlo", tmp_path / "out", inputs=samples, quantize="w8a16"))
    assert "convolution" not in (tmp_path / "out/model.stablehlo.mlir").read_text()
