"""Encoder-decoders: their files become one bundle, whose `encode` fills the caches that cross-attention reads."""

import json
import subprocess
import sys
from itertools import starmap
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.io import wavfile

import converters
from converters.engines.language import calls_for, encoding
from converters.engines.log_mel import LogMel
from converters.importers.builders.log_mel import log_mel
from converters.ir import Graph, TensorType, ops, parameter
from converters.ir.builder import building
from converters.ir.interpreter import interpret
from converters.ir.types import F32
from converters.pipeline.recheck import recheck
from converters.targets.bundles import open_bundle
from tests.support.checks import assert_verified, codes
from tests.support.encoder_decoders import START, VOCABULARY, encoder_decoder, runtime_logits
from tests.support.faults import with_faulty_pass
from tests.support.marks import extended
from tests.support.models import floats

SOURCE, TOKENS = [9, 4, 4, 60, 0, 31, 8, 2, 17, 5, 66], [START, 7, 7, 50, 1, 12]


def convert(folder, target="stablehlo", **options):
    return converters.convert(folder, target, folder.parent / "out", llm=True, **options)


def bundle_logits(out, source, tokens):
    """Takes all tokens but the last as a prompt, and the last in a call of its own."""
    bundle = open_bundle(out)
    language = bundle.manifest.language
    calls = [*calls_for(tokens[:-1], 0, language), *calls_for(tokens[-1:], len(tokens) - 1, language)]
    with bundle.session() as call:
        return [*starmap(call, [encoding(np.array(source), language.encoder), *calls])][-1]["logits"]


@pytest.mark.parametrize(
    ("target", "layout"), [("hexagon", "merged"), extended("adreno", "split"), extended("stablehlo", "direct")]
)
def test_each_layout_of_files_gives_the_runtimes_logits(target, layout, tmp_path):
    assert_verified(report := convert(encoder_decoder(tmp_path / "model", layout=layout), target, prefill_chunk=4))
    encoder = report.language.encoder
    assert (encoder.kind, encoder.shape, encoder.start_token, report.language.prefill_chunk) == ("tokens", [40], 3, 4)
    assert "softmax" not in report.stages[1].op_counts
    expected = runtime_logits(encoder_decoder(tmp_path / "split"), SOURCE, TOKENS)[-1]
    np.testing.assert_allclose(bundle_logits(tmp_path / "out", SOURCE, TOKENS), expected, atol=2e-4)
    # The keys and values for cross-attention are computed once.
    products = (kernel for kernel in report.kernels if kernel.multiply_adds)
    assert {x.entry for x in products if any(node.startswith("encoder:") for node in x.nodes)} <= {"encode"}


@pytest.mark.extended
@settings(max_examples=max(settings().max_examples // 5, 2))
@given(st.integers(2, 40), st.integers(1, 6), st.booleans(), st.data())
def test_logits_do_not_depend_on_the_capacities(tmp_path_factory, most, chunk, gates, data):
    folder = encoder_decoder(tmp_path_factory.mktemp("lengths") / "model", gates_by_the_source=gates)
    assert_verified(convert(folder, source_length=most, prefill_chunk=chunk))
    source, tokens = (data.draw(st.lists(st.integers(0, VOCABULARY - 1), min_size=1, max_size=n)) for n in (most, 40))
    expected = runtime_logits(folder, source, tokens)[-1]
    np.testing.assert_allclose(bundle_logits(folder.parent / "out", source, tokens), expected, atol=2e-4)


def test_positions_that_count_the_tokens_bound_the_lengths_too(tmp_path):
    language = convert(encoder_decoder(tmp_path / "model", counts_positions=True), verify=False).language
    assert (language.encoder.shape, language.context_length) == ([40], 40)


@pytest.mark.extended
def test_a_decoder_that_was_traced_without_a_mask_takes_one_token_at_a_time(tmp_path):
    folder = encoder_decoder(tmp_path / "model", continues_without_a_mask=True, gates_by_the_source=True)
    assert_verified(report := convert(folder, context_length=12))
    assert report.language.prefill_chunk == 1
    expected = runtime_logits(folder, SOURCE, TOKENS)[-1]
    np.testing.assert_allclose(bundle_logits(tmp_path / "out", SOURCE, TOKENS), expected, atol=2e-4)


@pytest.mark.parametrize("target", ["hexagon", extended("adreno"), extended("stablehlo")])
def test_speech_is_quantized_and_checked_on_wav_files(target, tmp_path):
    (sounds := tmp_path / "sounds").mkdir()
    for number, rate in enumerate((8000, 16000, 44100, 48000)):
        wavfile.write(sounds / f"{number}.wav", rate, floats(rate // 2, seed=number) / 8)
    folder = encoder_decoder(tmp_path / "model", takes="audio")
    assert_verified(report := convert(folder, target, inputs=sounds, quantize="w4", max_kl=10, context_length=8))
    encoder = report.language.encoder
    assert (encoder.kind, encoder.shape, encoder.sample_rate) == ("audio", [16000], 16000)
    assert (report.verification.inputs, report.quantization.calibration_samples) == ("given", 3)
    if target == "stablehlo":
        assert_verified(recheck(folder, tmp_path / "out", tmp_path / "again"))


@pytest.mark.extended
def test_an_encoder_without_a_front_end_takes_its_features(tmp_path):
    folder, features = encoder_decoder(tmp_path / "model", takes="tensor"), floats(8, 100)
    assert_verified(report := convert(folder, inputs={"encoder_input": features[None]}))
    assert (report.language.encoder.kind, report.language.encoder.shape) == ("tensor", [8, 100])
    expected = runtime_logits(folder, features, TOKENS)[-1]
    np.testing.assert_allclose(bundle_logits(tmp_path / "out", features, TOKENS), expected, atol=2e-4)


@pytest.mark.extended
def test_the_check_notices_an_encoder_that_attends_to_its_padding(monkeypatch, tmp_path):
    def one_key_more(op, new):
        if op.prim is not ops.cached_attention or op.attrs["is_causal"] or len(op.operands) == 4:
            return None
        queries, cache, position, *others = (new[x] for x in op.operands)
        return op.with_operands(queries, cache, position + 1, *others)

    with_faulty_pass(monkeypatch, one_key_more)
    report = convert(encoder_decoder(tmp_path / "model"), diagnose_seconds=60)
    assert codes(report) == ["verification_mismatch"]
    assert report.first_wrong.node and report.first_wrong.pass_name == "fault"


@pytest.mark.parametrize(
    ("removed", "options", "said"),
    [
        ("decoder_model.onnx", {}, 'no file gives "present.0.encoder.key"'),
        ("encoder_model.onnx", {}, "with its encoder"),
        ("generation_config.json", {}, "decoder_start_token_id"),
        (None, {"source_length": 41}, "the encoder has 40 positions"),
        (None, {"inputs": {"encoder_input_ids": np.ones((1, 41), int)}}, "1 to 40 integers"),
    ],
)
def test_an_export_that_lacks_something_is_told_what(removed, options, said, tmp_path):
    folder = encoder_decoder(tmp_path / "model")
    if removed:
        (folder / removed).unlink()
    (refusal,) = convert(folder, **options).errors
    assert said in f"{refusal.message} {refusal.hint}"


@settings(max_examples=max(settings().max_examples // 2, 5))
@given(st.integers(8, 80), st.integers(1, 80), st.integers(1, 12), st.sampled_from([1, 1e-3, 0]))
def test_the_front_end_in_the_graph_is_the_one_in_numpy(frame, hop, frames, loudness):
    mel = LogMel(16000, max(frames * min(hop, frame), frame), frame, min(hop, frame), 3)
    audio, x = floats(1, mel.samples) * np.float32(loudness), parameter(TensorType(F32, (1, mel.samples)))
    with building():
        graph = Graph({"audio": x}, {"features": log_mel(x, mel)})
    np.testing.assert_allclose(interpret(graph, {"audio": audio})["features"], mel(audio), atol=1e-4)


@pytest.mark.extended
@pytest.mark.parametrize("bands", [80, 128])
def test_the_front_end_is_that_of_transformers(bands, tmp_path):
    seconds = np.arange(48000) / 16000
    np.save(tmp_path / "audio.npy", audio := np.sin(2000 * seconds**2).astype(F32) + floats(48000) / 1000)
    script = (
        "import json, numpy, transformers\n"
        f"extract = transformers.WhisperFeatureExtractor({bands})\n"
        "print(json.dumps(extract(numpy.load('audio.npy'), sampling_rate=16000).input_features[0].tolist()))"
    )
    expected = json.loads(subprocess.check_output([Path(sys.prefix, "pytorch/bin/python"), "-c", script], cwd=tmp_path))
    features = LogMel(16000, 480000, 400, 160, bands)(np.pad(audio, (0, 432000)))
    np.testing.assert_allclose(features[0], expected, atol=2e-4)
