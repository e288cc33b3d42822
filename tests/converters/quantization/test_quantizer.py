"""The option `quantize`. Losses are measured again here, with the uploaded model on its own runtime."""

import random
import re

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto

import converters
from converters.engines.onnx.observing import observe
from converters.quantizer.ranges import METHODS
from tests.conformance.cases import all_cases
from tests.support.checks import assert_verified, codes, onnx_runtime, snr_db
from tests.support.marks import extended, quick_on
from tests.support.models import Net, floats

LOWEST = np.finfo(np.float32).min
TOKENS, WIDTH = 12, 16


def each(arrays):
    return [{name: x[n : n + 1] for name, x in arrays.items()} for n in range(len(next(iter(arrays.values()))))]


def delivered_and_float(model, out, arrays, output=0):
    """One output on each sample, from the artifact and from the uploaded model."""
    sides = ([converters.run(out, x) for x in each(arrays)], [onnx_runtime(model, x) for x in each(arrays)])
    return [np.stack([list(run.values())[output] for run in side]) for side in sides]


def quantize(net, output, tmp_path, arrays, target="tosa", quantize="int8", **options):
    model = net.save(tmp_path / "model.onnx", *([output] if isinstance(output, str) else output))
    return model, converters.convert(model, target, tmp_path / "out", inputs=arrays, quantize=quantize, **options)


def precisions(report):
    return {layer.node: layer.precision for layer in report.quantization.layers}


def has_floats(out):
    return bool(re.search(r"[x<]f(16|32)>", (out / "model.tosa.mlir").read_text()))


def dense(net, x, inputs, outputs, name, seed=0):
    product = net.MatMul(x, floats(inputs, outputs, seed=seed) / np.float32(np.sqrt(inputs)), name=name)
    return net.Add(product, floats(outputs, seed=seed) / 10)


def as_float(net, mask):
    return net.Cast(net.Unsqueeze(mask, [1]), to=TensorProto.FLOAT)


def as_bool(net, mask):
    return net.Cast(net.Unsqueeze(mask, [1]), to=TensorProto.BOOL)


def masked_fill(net, scores, mask):
    inverted = net.Sub(np.float32(1), as_float(net, mask))
    return net.Softmax(net.Add(scores, net.Where(net.Cast(inverted, to=TensorProto.BOOL), LOWEST, inverted)))


def guarded(net, scores, mask):
    weights = net.Softmax(net.Add(scores, net.Where(as_bool(net, mask), np.float32(0), np.float32(-np.inf))))
    return net.Where(net.IsNaN(weights), np.float32(0), weights)


def causal_with_bias(net, scores, mask):
    causal = np.where(np.tri(TOKENS), floats(TOKENS, TOKENS), -1e9).astype(np.float32)
    return net.Softmax(net.Add(scores, net.Add(causal, net.Where(as_bool(net, mask), np.float32(0), LOWEST))))


MASKINGS = {
    "times the lowest float": lambda net, scores, mask: net.Softmax(
        net.Add(scores, net.Mul(net.Sub(np.float32(1), as_float(net, mask)), LOWEST))
    ),
    "times 10000": lambda net, scores, mask: net.Softmax(
        net.Add(net.Mul(net.Sub(as_float(net, mask), np.float32(1)), np.float32(10000)), scores)
    ),
    "where": lambda net, scores, mask: net.Softmax(net.Where(net.Not(as_bool(net, mask)), np.float32(-1e9), scores)),
    "masked_fill": masked_fill,
    "guarded against NaN": guarded,
    "causal, with a bias": causal_with_bias,
}


def transformer(masking="times the lowest float", mask_type=np.int64, pools=True, dims=(1, TOKENS)):
    """One encoder layer, and the mean over the tokens in use."""
    net = Net()
    ids, mask = net.input("ids", dims, np.int64), net.input("mask", dims, mask_type)
    x = net.LayerNormalization(net.Gather(floats(50, WIDTH), ids), 1 + floats(WIDTH) / 9, name="first norm")
    query, key, value = (dense(net, x, WIDTH, WIDTH, name, seed) for seed, name in enumerate(("q", "k", "v")))
    scores = net.Div(net.MatMul(query, net.Transpose(key, perm=[0, 2, 1]), name="scores"), np.float32(4))
    x = net.Add(x, net.MatMul((MASKINGS.get(masking) or masking)(net, scores, mask), value, name="mix"))
    x = net.LayerNormalization(x, 1 + floats(WIDTH) / 9, floats(WIDTH) / 9)
    x = net.Add(x, dense(net, net.Gelu(dense(net, x, WIDTH, 32, "up")), 32, WIDTH, "down"))
    if not pools:
        return net, x
    in_use = net.Cast(net.Unsqueeze(mask, [2]), to=TensorProto.FLOAT)
    return net, net.Div(net.ReduceSum(net.Mul(x, in_use), [1]), net.Max(net.ReduceSum(in_use, [1]), np.float32(1e-9)))


def sentences(lengths, seed=0, tokens=TOKENS):
    ids = np.random.default_rng(seed).integers(0, 50, (len(lengths), tokens))
    return {"ids": ids, "mask": (np.arange(tokens) < np.array(lengths)[:, None]).astype(np.int64)}


@pytest.mark.parametrize("masking", [x if x in ("where", "times the lowest float") else extended(x) for x in MASKINGS])
def test_masks_are_not_calibrated_as_data(masking, tmp_path):
    calibration = sentences([TOKENS] * 16)  # No sample shows what a mask does.
    model, report = quantize(*transformer(masking), tmp_path, calibration, quantize="w8a16", profile="int")
    assert_verified(report)
    assert not has_floats(tmp_path / "out")
    assert snr_db(*delivered_and_float(model, tmp_path / "out", sentences([1, 3, 7], seed=1))) > 33


@pytest.mark.extended
def test_a_count_of_tokens_is_not_calibrated_on_short_sentences(tmp_path):
    model, report = quantize(
        *transformer(mask_type=np.float32), tmp_path, sentences([1, 2, 3, 4] * 8), quantize="w8a16"
    )
    assert_verified(report)
    long = sentences([TOKENS] * 3, seed=1)
    assert snr_db(*delivered_and_float(model, tmp_path / "out", long | {"mask": np.float32(long["mask"])})) > 25


@pytest.mark.parametrize("forbidding", [-np.inf, extended(LOWEST), extended(-1e4)])
def test_a_mask_that_comes_in_as_a_bias(forbidding, tmp_path):
    def biased(arrays):
        return arrays | {"mask": np.where(arrays["mask"], 0, forbidding).astype(np.float32)}

    net, y = transformer(
        lambda net, scores, mask: net.Softmax(net.Add(scores, net.Unsqueeze(mask, [1]))), np.float32, pools=False
    )
    model, report = quantize(net, y, tmp_path, biased(sentences([5, 12] * 8)), quantize="w8a16", profile="int")
    assert_verified(report)
    assert snr_db(*delivered_and_float(model, tmp_path / "out", biased(sentences([2, 9], seed=1)))) > 33


@pytest.mark.parametrize("classes", [[0, 1], [0, 1, 2, 3]])
def test_a_large_negative_bias_is_no_mask(classes, tmp_path):
    net, centres = Net(), np.diag(np.float32([9, 9.5, 10.5, 11]))
    y = net.Softmax(net.Add(net.MatMul(net.input("x", [1, 4]), 2 * centres), -(centres**2).sum(0)))
    _, report = quantize(net, y, tmp_path, {"x": centres[np.resize(classes, 32)] + floats(32, 4) / 2})
    assert_verified(report)
    np.testing.assert_allclose(converters.run(tmp_path / "out", {"x": centres[2:3]})[y], [[0, 0, 1, 0]], atol=0.02)


@pytest.mark.extended
@pytest.mark.parametrize("options", [{}, {"profile": "int"}])
@pytest.mark.parametrize("calibrated_on", [-1e4, 0])
def test_a_bias_input_may_take_values_that_the_samples_lack(options, calibrated_on, tmp_path):
    net = Net()
    y = net.Softmax(net.Add(net.MatMul(net.input("x", [1, 16]), floats(16, 8) / 4), net.input("bias", [1, 8])))
    samples = {"x": floats(32, 16), "bias": np.where(floats(32, 8) > 1, np.float32(calibrated_on), np.float32(0))}
    model, report = quantize(net, y, tmp_path, samples, **options)
    assert_verified(report)
    biases = [[0, *[-20] * 7], [-1, -2, 0, 0, -3, -1e4, 0, 0], *([] if options else [[-2e3, *[-3e3] * 6, -2e3]])]
    arrays = {"x": floats(len(biases), 16, seed=1), "bias": np.float32(biases)}
    np.testing.assert_allclose(*delivered_and_float(model, tmp_path / "out", arrays), atol=0.03)


@pytest.mark.parametrize(
    ("mask_type", "factor", "mask"),
    [(np.float32, -1e4, [1, 0.9999, 0.7, 1]), (np.int64, -1e4, [0, 0, 0, 0]), (np.int64, -100, [1, 0, 0, 0])],
    ids=["a soft mask", "a row that is masked throughout", "scores that outweigh the mask"],
)
def test_a_mask_becomes_a_condition_only_where_that_is_exact(mask_type, factor, mask, tmp_path):
    net, spread = Net(), np.float32(60 if factor == -100 else 1)
    flags = net.Sub(np.float32(1), net.Cast(net.input("mask", [1, 4], mask_type), to=TensorProto.FLOAT))
    y = net.Softmax(
        net.Add(net.MatMul(net.input("x", [1, 4]), np.eye(4, dtype="f") * spread), net.Mul(flags, np.float32(factor)))
    )
    model, report = quantize(
        net, y, tmp_path, {"x": floats(32, 4), "mask": np.ones((32, 4), mask_type)}, quantize="w8a16"
    )
    assert_verified(report)
    arrays = {"x": np.float32([[-1, 1.5, 0, 0.5]]), "mask": np.array([mask], mask_type)}
    np.testing.assert_allclose(*delivered_and_float(model, tmp_path / "out", arrays), atol=0.1)


@pytest.mark.parametrize("pooling", ["maximum", "mean"])
def test_pooling_is_calibrated_for_padding_that_the_samples_lack(pooling, tmp_path):
    net = Net()
    x, mask = net.MatMul(net.input("x", [1, 9, 8]), floats(8, 8)), net.input("mask", [1, 9, 1])
    if pooling == "maximum":
        pooled = net.ReduceMax(net.Add(x, net.Mul(net.Sub(np.float32(1), mask), np.float32(-1e4))), [1])
    else:
        pooled = net.Div(net.ReduceSum(net.Mul(x, mask), [1]), net.ReduceSum(mask, [1]))
    model, report = quantize(
        net, net.MatMul(pooled, floats(8, 8)), tmp_path, {"x": floats(64, 9, 8), "mask": np.ones((64, 9, 1), "f")}
    )
    assert_verified(report)
    arrays = {"x": floats(4, 9, 8, seed=1), "mask": np.tile(np.float32(np.arange(9) < 1)[:, None], (4, 1, 1))}
    assert snr_db(*delivered_and_float(model, tmp_path / "out", arrays)) > 25


def test_a_sentinel_that_reaches_no_softmax_stays_float(tmp_path):
    net = Net()
    x = dense(net, net.input("x", [1, 6, 8]), 8, 8, "first")
    masked = net.Where(net.input("keep", [1, 6, 1], bool), x, np.float32(-1e9), name="masked")
    y = dense(net, net.ReduceMax(masked, [1]), 8, 4, "second")
    model, report = quantize(net, y, tmp_path, {"x": floats(16, 6, 8), "keep": np.ones((16, 6, 1), bool)})
    assert_verified(report)
    assert precisions(report) == {"first": "int8", "masked": "float", "reducemax3": "float", "second": "int8"}
    arrays = {"x": floats(4, 6, 8), "keep": np.arange(24).reshape(4, 6, 1) % 3 > 0}
    assert snr_db(*delivered_and_float(model, tmp_path / "out", arrays)) > 20


@quick_on("tosa")
@pytest.mark.parametrize(("mode", "least_db"), [("int8", 20), extended("w8a16", 33)])
def test_a_whole_transformer_is_integer_on_every_target(target, mode, least_db, tmp_path):
    model, report = quantize(*transformer(), tmp_path, sentences([3, 6, 9, 12] * 4), target, mode)
    assert_verified(report)
    assert [entry for entry in report.quantized_ops if entry.route == "float"] == []
    assert report.quantization.work[{"int8": "int8", "w8a16": "int16"}[mode]] == 1
    assert snr_db(*delivered_and_float(model, tmp_path / "out", sentences([4, 11], seed=1))) > least_db


def detector():
    """As YOLO does, it joins boxes and scores, splits them, and joins them again."""
    net = Net()
    features = net.Relu(net.Conv(net.input("image", [1, 3, 8, 8]), floats(8, 3, 3, 3) / 5, pads=[1] * 4))
    heads = net.Concat(net.Conv(features, floats(4, 8, 1, 1) * 60), net.Conv(features, floats(2, 8, 1, 1)), axis=1)
    boxes, logits = net.Split(net.Reshape(heads, [1, 6, 64]), [4, 2], axis=1, outputs=2)
    return net, net.Concat(boxes, net.Sigmoid(logits, name="scores"), axis=1, name="join")


@pytest.mark.parametrize("options", [{}, {"profile": "int"}])
def test_boxes_and_scores_do_not_share_an_8_bit_scale(options, tmp_path):
    model, report = quantize(*detector(), tmp_path, {"image": floats(16, 3, 8, 8)}, **options)
    assert_verified(report)
    assert codes(report, "warning") == ["needs_extension"] * bool(options)  # The joined output has 16 bits.
    got, want = delivered_and_float(model, tmp_path / "out", {"image": floats(4, 3, 8, 8, seed=1)})
    assert np.abs(got - want)[:, :, 4:].mean() < 0.015 and np.abs(want).max() > 300
    boxes, scores = report.quantization_loss[0].parts
    assert (boxes.place, scores.place, scores.node) == ("[:, 0:4, :]", "[:, 4:6, :]", "scores")
    assert scores.max_abs_error < 0.1 < boxes.max_abs_error


def with_an_outlier():
    """The input of "sensitive" has a channel that dwarfs the others, and that it does not use.

    The channels are shuffled on the way, so they can't be evened out.
    """
    net, gains = Net(), np.float32([300] + [1] * 15)
    x = net.Tanh(dense(net, net.input("x", [1, 16]), 16, 16, "block/first"))
    x = net.MatMul(x, floats(16, 16, seed=1) / 4 * gains, name="block/loud")
    x = net.Reshape(net.Transpose(net.Reshape(x, [4, 4])), [1, 16])
    x = net.MatMul(x, floats(16, 16, seed=2) / 4 * (gains == 1)[:, None], name="sensitive")
    return net, dense(net, net.Relu(x), 16, 8, "last[0]")


SAMPLES = {"x": floats(64, 16)}


def test_a_ruined_output_fails_and_names_the_layer(tmp_path):
    _, report = quantize(*with_an_outlier(), tmp_path, SAMPLES, calibration="minmax")
    assert (report.status, codes(report)) == ("failed", ["quantization_loss"])
    assert "quantize=auto" in report.errors[0].hint and ': "sensitive"' in report.errors[0].hint
    assert report.quantization.layers[0].node == "sensitive" and report.quantization.snr_db < 3
    assert_verified(quantize(*with_an_outlier(), tmp_path, SAMPLES, calibration="minmax", min_snr_db=-10)[1])


def test_under_15_db_fails_unless_it_is_allowed(tmp_path):
    net, gains = Net(), np.float32([60] + [1] * 15)
    y = net.MatMul(net.input("x", [1, 16]), floats(16, 8) * (gains == 1)[:, None])
    _, report = quantize(net, y, tmp_path, samples := {"x": SAMPLES["x"] * gains}, calibration="minmax")
    assert 3 < report.quantization.snr_db < 15 and codes(report) == ["quantization_loss"]
    assert_verified(quantize(net, y, tmp_path, samples, calibration="minmax", min_snr_db=3)[1])


@pytest.mark.parametrize("options", [{"quantize": "auto", "min_snr_db": 20}, {"keep_16bit": "sensitive"}])
def test_only_the_sensitive_layer_is_raised(options, tmp_path):
    model, report = quantize(*with_an_outlier(), tmp_path, SAMPLES, **options)
    assert_verified(report)
    assert [node for node, precision in precisions(report).items() if precision != "int8"] == ["sensitive"]
    assert (report.quantization.calibration_samples, report.quantization.held_out_samples) == (48, 16)
    assert report.quantization.work == pytest.approx({"int8": 5 / 7, "int16": 2 / 7, "float": 0}, abs=1e-4)
    assert snr_db(*delivered_and_float(model, tmp_path / "out", {"x": floats(8, 16, seed=1)})) > 20


def test_auto_goes_on_to_float_where_the_target_allows(tmp_path):
    model, report = quantize(*with_an_outlier(), tmp_path, SAMPLES, quantize="auto", min_snr_db=44)
    assert_verified(report)
    assert 0 < report.quantization.work["float"] < 1 and report.quantization.snr_db >= 44
    assert snr_db(*delivered_and_float(model, tmp_path / "out", {"x": floats(8, 16, seed=1)})) > 42


def test_auto_raises_weights_where_there_are_no_floats(tmp_path):
    net, weights, in_use = Net(), floats(16, 8), np.arange(16) > 0
    weights[0] = 100
    y = net.MatMul(net.input("x", [1, 16]), weights)
    model, report = quantize(net, y, tmp_path, {"x": SAMPLES["x"] * in_use}, quantize="auto", profile="int")
    assert_verified(report)
    assert "with its weights" in report.quantization.layers[0].reason
    assert snr_db(*delivered_and_float(model, tmp_path / "out", {"x": floats(8, 16, seed=1) * in_use})) > 40


@pytest.mark.extended
def test_a_layer_norm_as_flax_writes_it(tmp_path):
    net = Net()
    x = net.input("x", [1, 5, 16])
    mean = net.ReduceMean(x, [-1])
    variance = net.Max(net.Sub(net.ReduceMean(net.Mul(x, x), [-1]), net.Mul(mean, mean)), np.float32(0))
    factors = net.Mul(net.Reciprocal(net.Sqrt(net.Add(variance, np.float32(1e-6)))), 1 + floats(16) / 9)
    y, samples = net.Mul(net.Sub(x, mean), factors), {"x": floats(16, 5, 16)}
    model, report = quantize(net, y, tmp_path, samples, quantize="w8a16", profile="int")
    assert_verified(report)
    assert snr_db(*delivered_and_float(model, tmp_path / "out", {"x": floats(2, 5, 16, seed=1)})) > 50


@pytest.mark.extended
@pytest.mark.parametrize("options", [{"profile": "int"}, {}])
def test_a_goal_out_of_reach_fails_and_says_how_near_it_came(options, tmp_path):
    _, report = quantize(*with_an_outlier(), tmp_path, SAMPLES, quantize="auto", min_snr_db=90, **options)
    assert (report.status, codes(report)) == ("failed", ["quantization_loss"])
    assert 30 < report.quantization.snr_db < 90 and f"{report.quantization.snr_db:g} dB" in report.errors[0].message
    assert not (tmp_path / "out/model.tosa").exists()


def test_the_loss_is_of_samples_that_were_not_calibrated_on(tmp_path):
    def loss_with_a_loud_sample(number):
        net, samples = Net(), floats(16, 64)
        samples[number] *= 30
        report = quantize(net, dense(net, net.input("x", [1, 64]), 64, 8, "dense"), tmp_path, {"x": samples})[1]
        return report.quantization_loss[0].max_abs_error

    assert sum(loss_with_a_loud_sample(number) > 10 for number in range(16)) == 4  # Only there is it clipped.


@pytest.mark.parametrize(
    ("names", "kept"),
    [(["block/*"], ["block/first", "block/loud"]), ("last[0],Tanh", ["last[0]", "tanh2"])],
)
def test_keep_float_takes_names_patterns_and_operators(names, kept, tmp_path):
    _, report = quantize(*with_an_outlier(), tmp_path, SAMPLES, quantize="w8a16", keep_float=names)
    assert_verified(report)
    assert sorted(node for node, precision in precisions(report).items() if precision == "float") == kept
    graph = onnx.load(tmp_path / "out/model.quantized.onnx").graph
    weights = {tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT}
    in_float = {node.name for node in graph.node if node.op_type == "MatMul" and node.input[1] in weights}
    assert in_float == set(kept) - {"tanh2"}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"keep_float": "sensitiv"}, 'Did you mean "sensitive"?'),
        ({"keep_16bit": "*/none/*"}, "no node matches"),
        ({"keep_float": "sensitive", "profile": "int"}, "profile=int rules out"),
        ({"quantize": None, "min_snr_db": 20}, 'needs the option "quantize"'),
        ({"calibration": "entropy"}, "percentile"),
    ],
)
def test_mistaken_controls_are_refused(options, words, tmp_path):
    _, report = quantize(*with_an_outlier(), tmp_path, SAMPLES, **options)
    assert codes(report) == ["invalid_option"] and words in str(report.errors[0])


@pytest.mark.parametrize(
    ("samples", "mode", "code"),
    [
        (floats(1, 16), "auto", "invalid_inputs"),
        (np.ones((2, 16), np.uint8), "int8", "invalid_inputs"),
        *((np.float32([[1] * 15 + [x]] * 2), "int8", "calibration_failed") for x in (np.nan, np.inf, -np.inf)),
    ],
)
def test_unfit_samples_are_refused(samples, mode, code, tmp_path):
    assert codes(quantize(*with_an_outlier(), tmp_path, {"x": samples}, quantize=mode)[1]) == [code]


def test_an_input_that_is_always_zero_gets_a_warning(tmp_path):
    net = Net()
    y = net.Add(*(dense(net, net.input(name, [1, 8]), 8, 8, name) for name in ("x", "state")))
    _, report = quantize(net, y, tmp_path, {"x": floats(8, 8), "state": np.zeros((1, 8))})
    assert [
        found.message
        for found in report.diagnostics
        if "zero in every sample" in found.message and "state" in found.message
    ]


@pytest.mark.parametrize(("method", "clips"), [("minmax", False), ("percentile", True), ("mse", True)])
def test_calibration_methods(method, clips, tmp_path):
    net, samples = Net(), floats(3, 20_000, 16)
    samples[0, 0, 0] = 25
    y = net.MatMul(net.input("x", [1, 20_000, 16]), floats(16, 2))
    _, report = quantize(net, y, tmp_path, {"x": samples}, calibration=method, quantized_io=True)
    top = (127 - report.inputs[0].zero_point) * report.inputs[0].scale
    assert report.quantization.calibration == method and (4 < top < 20 if clips else top == pytest.approx(25, abs=0.1))


@given(st.integers(0, 99), st.floats(-20, 20), st.sampled_from([0, 3, -50]))
def test_no_method_leaves_the_range_that_was_seen(tmp_path_factory, seed, exponent, mean):
    net, x = Net(), np.float32((floats(500, seed=seed) ** 3 + mean) * 2**exponent)
    path = net.save(tmp_path_factory.getbasetemp() / "identity.onnx", net.Identity(net.input("x", [500])))
    (seen,) = observe(path, [{"x": x}], ())[0].values()
    np.testing.assert_allclose(np.repeat(seen.values, seen.counts), np.sort(x), rtol=1 / 64)
    for method in METHODS.values():
        low, high = method(seen)
        assert min(x.min(), 0) <= low <= np.median(x) <= high <= max(x.max(), 0)


@pytest.mark.parametrize("form", ["dense", "grouped"])
def test_bias_correction_takes_out_the_mean_error(form, tmp_path):
    def mean_error(**options):
        net, weights = Net(), floats(4, 32) / 20
        weights[:, 0] = 3  # It makes the steps coarse for the others.
        x = net.input("x", [1, 32] if form == "dense" else [1, 64, 1, 1])
        y = (
            net.Gemm(x, weights, floats(4), transB=1)
            if form == "dense"
            else net.Conv(x, weights[..., None, None], group=2)
        )
        samples = {"x": 5 + floats(32, 32) if form == "dense" else 5 + floats(32, 64, 1, 1)}
        model, _ = quantize(net, y, tmp_path, samples, quantize="w8a16", **options)
        return np.abs(np.subtract(*delivered_and_float(model, tmp_path / "out", samples)).mean(0)).max()

    assert mean_error() < 0.02 < 0.05 < mean_error(bias_correction=False)


def test_the_quantized_model_keeps_open_dimensions_and_node_names(tmp_path):
    model, report = quantize(
        *transformer(pools=False, dims=["batch", "tokens"]), tmp_path, sentences([3, 6, 9, 12] * 4), quantize="w8a16"
    )
    assert_verified(report)
    quantized, other = tmp_path / "out/model.quantized.onnx", sentences([2, 7, 5], tokens=7)
    assert snr_db(*(next(iter(onnx_runtime(x, other).values())) for x in (quantized, model))) > 30
    assert {"q", "scores", "mix", "first norm"} <= {node.name for node in onnx.load(quantized).graph.node}


def test_the_quantized_model_refuses_sizes_at_which_it_would_be_wrong(tmp_path):
    net = Net()
    x = net.Slice(net.input("x", [1, "length", 8]), [0], [10], [1])
    _, report = quantize(net, dense(net, x, 8, 4, "dense"), tmp_path, {"x": floats(8, 6, 8)})
    assert_verified(report)
    assert (
        next(iter(onnx_runtime(tmp_path / "out/model.quantized.onnx", {"x": floats(1, 9, 8)}).values())).shape[1] == 9
    )
    with pytest.raises(Exception, match="Reshape"):
        onnx_runtime(tmp_path / "out/model.quantized.onnx", {"x": floats(1, 11, 8)})


@pytest.mark.extended
def test_quantizing_for_an_artifact_with_open_dimensions(tmp_path):
    net = Net()
    y = net.Conv(net.Relu(net.Conv(net.input("x", ["n", 3, "h", "w"]), floats(4, 3, 3, 3))), floats(2, 4, 1, 1))
    model, report = quantize(net, y, tmp_path, {"x": floats(8, 3, 9, 9)}, "stablehlo", dynamic=True)
    assert_verified(report)
    other = {"x": floats(2, 3, 5, 14)}
    assert snr_db(converters.run(tmp_path / "out", other)[y], onnx_runtime(model, other)[y]) > 20


@pytest.mark.parametrize("options", [{}, {"profile": "int"}])
@pytest.mark.parametrize("dtype", ["float16", "float64", "uint8"])
def test_other_input_types(dtype, options, tmp_path):
    net, working = Net(), "float32" if dtype == "uint8" else dtype
    x, samples = net.input("x", [1, 16], dtype), (floats(16, 16) * 30 + 120).astype(dtype)
    x = net.Cast(x, to=TensorProto.FLOAT) if dtype == "uint8" else x
    y = net.Tanh(
        net.MatMul(
            net.Sub(x, np.full(16, 120, working) + np.arange(16, dtype=working)), floats(16, 4, dtype=working) / 200
        )
    )
    model, report = quantize(net, y, tmp_path, {"x": samples}, **options)
    assert_verified(report)
    assert snr_db(*delivered_and_float(model, tmp_path / "out", {"x": samples[:4]})) > 25


def test_layers_around_a_loop_are_quantized_and_the_loop_is_named(tmp_path):
    net = Net()
    x = net.Transpose(dense(net, net.input("x", [1, 9, 8]), 8, 8, "before"), perm=[1, 0, 2])
    states = net.LSTM(x, floats(1, 16, 8) / 3, floats(1, 16, 4) / 3, hidden_size=4, name="lstm")
    model, report = quantize(net, dense(net, states, 4, 3, "after"), tmp_path, {"x": floats(8, 9, 8)})
    assert_verified(report)
    assert (precisions(report)["before"], precisions(report)["after"]) == ("int8", "int8")
    assert any('"lstm": loops and conditionals stay float' in found.message for found in report.diagnostics)
    assert snr_db(*delivered_and_float(model, tmp_path / "out", {"x": floats(2, 9, 8)})) > 20


def test_a_model_that_we_misread_is_not_quantized(monkeypatch, tmp_path):
    from converters.importers.onnx.source import OnnxSource
    from converters.ir import ops
    from converters.ir.rewrite import rewrite_graph

    def misread(self, types, import_graph=OnnxSource.import_graph):
        graph, found = import_graph(self, types)
        return rewrite_graph(
            graph, lambda op, new: ops.tanh(new[op.operands[0]]) * 1.01 if op.prim is ops.tanh else None
        ), found

    monkeypatch.setattr(OnnxSource, "import_graph", misread)
    assert codes(quantize(*with_an_outlier(), tmp_path, SAMPLES, quantize="w8a16")[1]) == ["verification_mismatch"]


@pytest.mark.extended
def test_any_operator_is_quantized_or_left_in_float(tmp_path):
    """A seeded choice of onnx's operator tests, of those that convert as they are."""
    cases = [case for case in all_cases() if [x.dtype for x in case.inputs.values()][:1] == [np.float32]]
    cases = [case for case in cases if all(x.size and np.isfinite(x).all() for x in case.inputs.values())]
    verified = 0
    for number, case in enumerate(random.Random(0).sample(cases, 40)):
        onnx.save(case.model, model := tmp_path / f"{case.name}.onnx")
        plain = converters.convert(model, "tosa", tmp_path / "out", inputs=case.inputs)
        if plain.status == "succeeded" and plain.verification.reference.startswith("ONNX Runtime"):
            mode = ("int8", "w8a16")[number % 2]
            report = converters.convert(
                model, "tosa", tmp_path / "out", inputs=case.inputs, quantize=mode, min_snr_db=3
            )
            assert codes(report) in ([], ["invalid_option"]), case.name  # That is: quantized already.
            verified += report.verification.status == "passed"
    assert verified > 30
