"""Which models `llm` takes, and what it says of the others."""

import json

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import converters
from converters.ir import ops
from converters.pipeline.recheck import recheck
from tests.support.checks import assert_verified, codes
from tests.support.decoders import STYLES, decoder, runtime_logits, runtime_text
from tests.support.faults import with_faulty_pass
from tests.support.marks import extended
from tests.support.models import Net
from tests.support.tflite import Tflite

PROMPT = [5, 99, 0, 17, 17, 42, 3]


def convert(model, target="stablehlo", **options):
    return converters.convert(model, target, model.parent / "out", llm=True, **options)


@pytest.mark.parametrize("style", ["fused", "written_out", extended("standard")])
def test_each_exporters_decoder_writes_the_runtimes_text(style, tmp_path):
    model = decoder(tmp_path, style=style, window=9, softcap=2.0)
    assert_verified(report := convert(model, prefill_chunk=4))
    check = report.verification
    assert (check.prompt_tokens, check.decoded_tokens, check.outputs[0].top1_agreement) == (14, 32, 1)
    assert converters.generate(tmp_path / "out", PROMPT, max_new_tokens=12) == runtime_text(model, PROMPT, 12)
    assert report.stages[1].op_counts["cached_attention"] == 4
    assert "softmax" not in report.stages[1].op_counts


def test_the_context_is_as_long_as_the_models_positions_unless_it_is_given(tmp_path):
    model = decoder(tmp_path, positions=70)
    assert convert(model, verify=False).language.context_length == 70
    assert convert(model, verify=False, context_length=50).language.context_length == 50
    assert "f32[50,8] = constant" in (tmp_path / "out/ir/02-state.txt").read_text()
    (refusal,) = convert(model, context_length=71).errors
    assert refusal.message == 'Option "context_length" is 71, and the model has 70 positions.'


@pytest.mark.parametrize(
    ("flaw", "reason"),
    [
        ("looks_ahead", "its mask is not causal"),
        ("heads_take_turns", "must be contiguous"),
        ("no_softmax", "weights are not a softmax"),
    ],
)
def test_attention_of_another_kind_is_refused_in_every_layer(flaw, reason, tmp_path):
    report = convert(decoder(tmp_path, style="written_out", flaw=flaw))
    assert [(found.code, found.node) for found in report.errors] == [("not_a_decoder", f"mix{n}") for n in (0, 1)]
    assert reason in report.errors[0].message


def without_an_output(graph):
    del graph.output[-1]


def with_another_input(graph):
    graph.input.append(onnx.helper.make_tensor_value_info("image_features", onnx.TensorProto.FLOAT, [1, 9, 64]))


def with_a_fixed_cache(graph):
    graph.input[2].type.tensor_type.shape.dim[2].dim_value = 64


def with_a_mean_of_the_past(graph):
    graph.node[-1].output[0] = "plain"
    graph.node.append(onnx.helper.make_node("ReduceSum", [graph.input[2].name], ["sum"], "peek", keepdims=0))
    graph.node.append(onnx.helper.make_node("Add", ["plain", "sum"], ["logits"]))


def with_rounded_activations(graph):
    graph.node[-1].output[0] = "plain"
    graph.node.append(onnx.helper.make_node("DynamicQuantizeLinear", ["plain"], ["q", "s", "z"], "round"))
    graph.node.append(onnx.helper.make_node("DequantizeLinear", ["q", "s", "z"], ["logits"]))


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (without_an_output, 'no output gives "past_key_values.1.value" with the new tokens appended'),
        (with_another_input, 'it also takes "image_features" [1, 9, 64]'),
        (with_a_fixed_cache, "has a fixed length on axis 2"),
        (with_a_mean_of_the_past, 'ReduceSum "peek": it reads the KV cache outside attention'),
        (with_rounded_activations, 'DynamicQuantizeLinear "round": it quantizes activations'),
    ],
)
def test_a_model_that_does_not_fit_is_told_why(edit, said, tmp_path):
    model = onnx.load(path := decoder(tmp_path, style="written_out"))
    edit(model.graph)
    onnx.save(model, path)
    (refusal,) = convert(path).errors
    assert (refusal.code, said in refusal.message, bool(refusal.hint)) == ("not_a_decoder", True, True), refusal


def test_models_that_are_no_decoders_at_all(example, tmp_path):
    net, other = Net(), Tflite()
    encoder = net.save(tmp_path / "e.onnx", net.Gather(np.eye(4, dtype="f4"), net.input("ids", [1, "n"], np.int64)))
    tflite = other.save(tmp_path / "m.tflite", other.op("ABS", other.input("x", [2])))
    said = [converters.convert(x, "adreno", tmp_path, llm=True).errors[0].message for x in (example, encoder, tflite)]
    for message, cause in zip(said, ("token ids", "past keys and values", "ONNX models only"), strict=True):
        assert cause in message


@pytest.mark.parametrize(
    ("target", "options", "said"),
    [
        ("tosa", {"llm": True}, "llm needs the target adreno, hexagon or stablehlo"),
        ("stablehlo", {"llm": True, "dynamic": True}, "neither dynamic"),
        ("adreno", {"context_length": 64}, '"context_length" needs the option "llm"'),
        ("adreno", {"llm": True, "context_length": 0}, "context_length"),
        ("adreno", {"llm": True, "quantize": "int8"}, "only quantize=w4"),
        ("adreno", {"llm": True, "max_dims": {"n": 4}}, 'can\'t take "max_dims"'),
        ("adreno", {"quantize": "w4", "calibration": "mse"}, 'can\'t take "calibration"'),
    ],
)
def test_options_that_do_not_go_together(target, options, said, example, tmp_path):
    (refusal,) = converters.convert(example, target, tmp_path, **options).errors
    assert (refusal.code, said in refusal.message) == ("invalid_option", True), refusal


@pytest.mark.extended
def test_a_cache_that_its_exporter_cuts_to_the_window(tmp_path):
    model = onnx.load(whole := decoder(tmp_path, window=5, layers=1))
    (attention,) = (node for node in model.graph.node if node.op_type == "GroupQueryAttention")
    attention.attribute.append(onnx.helper.make_attribute("sliding_window_cache", 1))
    onnx.save(model, path := tmp_path / "cut.onnx")
    assert_verified(convert(path))
    assert converters.generate(tmp_path / "out", PROMPT, 5) == runtime_text(whole, PROMPT, 5)


@pytest.mark.extended
def test_a_model_that_takes_one_token_at_a_time(tmp_path):
    model = onnx.load(whole := decoder(tmp_path, style="written_out"))
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 1
    onnx.save(model, path := tmp_path / "one.onnx")
    assert_verified(report := convert(path))
    assert report.language.prefill_chunk == 1
    assert converters.generate(tmp_path / "out", PROMPT, 5) == runtime_text(whole, PROMPT, 5)


@pytest.mark.extended
@settings(max_examples=max(settings().max_examples // 5, 2))
@given(st.integers(1, 40), st.integers(1, 9), st.data())
def test_logits_do_not_depend_on_how_a_prompt_is_cut(tmp_path_factory, context, chunk, data):
    model = decoder(tmp_path_factory.mktemp("cut"), layers=1, style=data.draw(st.sampled_from(STYLES)))
    assert_verified(convert(model, context_length=context, prefill_chunk=chunk))
    prompt = data.draw(st.lists(st.integers(0, 100), min_size=1, max_size=context))
    (logits,) = converters.run(model.parent / "out", {"input_ids": np.array([prompt])}).values()
    np.testing.assert_allclose(logits, runtime_logits(model, prompt)[None, -1:], atol=1e-4)


def off_by_one(op, new):
    if op.prim is ops.cached_attention and op.shape[0] == 1:
        return op.with_operands(*(new[x] for x in op.operands), reach=20)
    return None


def slightly_sharper(op, new):
    if op.prim is ops.cached_attention:
        return op.with_operands(*(new[x] for x in op.operands), scale=op.attrs["scale"] * 1.003)
    return None


@pytest.mark.parametrize(
    ("fault", "where"), [(off_by_one, "20, in decode"), extended(slightly_sharper, "3, in prefill")]
)
def test_verification_names_the_first_token_that_a_fault_reaches(fault, where, monkeypatch, tmp_path):
    with_faulty_pass(monkeypatch, fault)
    report = convert(decoder(tmp_path), prefill_chunk=4, diagnose_seconds=0)
    assert (report.status, codes(report)) == ("failed", ["verification_mismatch"])
    assert f"differs from the source at position {where}" in report.verification.reason


@pytest.mark.extended
def test_given_prompts_are_verified_and_bad_ones_named(tmp_path):
    model = decoder(tmp_path)
    assert_verified(report := convert(model, inputs={"input_ids": np.array([PROMPT, PROMPT[::-1]])}))
    assert (report.verification.inputs, report.verification.decoded_tokens) == ("given", 64)
    for ids, said in (([[101]], "outside the vocabulary"), ([[0.5]], "integers"), ([[1] * 97], "1 to 96")):
        (refusal,) = convert(model, inputs={"input_ids": np.array(ids)}).errors
        assert (refusal.code, said in refusal.message) == ("invalid_inputs", True)


@pytest.mark.extended
def test_a_bundle_is_checked_again_later_and_changed_weights_fail(tmp_path):
    model = decoder(tmp_path, vocabulary=600)
    convert(model, verify=False)
    assert_verified(recheck(model, tmp_path / "out", tmp_path / "again"))
    (largest,) = json.loads((tmp_path / "out/weights.json").read_text())
    weights = np.memmap(tmp_path / "out/weights.bin", np.uint8, "r+", largest["offset"])
    weights[1000] ^= 0x88
    weights.flush()
    assert recheck(model, tmp_path / "out", tmp_path / "again").verification.status == "failed"


@pytest.mark.extended
def test_the_check_goes_beyond_a_sliding_window(monkeypatch, tmp_path):
    def without_window(op, new):
        return op.with_operands(*(new[x] for x in op.operands), reach=96) if op.prim is ops.cached_attention else None

    model = decoder(tmp_path, layers=1, window=80)
    assert_verified(converters.convert(model, "stablehlo", tmp_path / "right", llm=True))
    with_faulty_pass(monkeypatch, without_window)
    assert codes(convert(model, diagnose_seconds=0)) == ["verification_mismatch"]
