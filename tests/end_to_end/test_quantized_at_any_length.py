"""MiniLM, quantized and bounded by one command, on real text of lengths that calibration never saw."""

from pydoc_data.topics import topics  # English prose that comes with Python.

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import converters
from converters.formats.tokenizer import Tokenizer
from converters.report import Report
from tests.support.checks import assert_verified, onnx_runtime, snr_db
from tests.support.networks import minilm
from tests.support.servers import lowerdeck


def passages(topic, count, length):
    """Cuts a text into inputs of this many tokens, each between [CLS] and [SEP]."""
    hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
    first, *words, last = Tokenizer(minilm().parent).encode(topics[topic])
    ids = np.array([[first, *row, last] for row in np.reshape(words[: count * (length - 2)], (count, -1))])
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


@pytest.mark.extended
@pytest.mark.timeout(1800)
def test_quantized_minilm_takes_any_length_up_to_512(target, tmp_path):
    np.savez(samples := tmp_path / "samples.npz", **passages("objects", 16, 32))
    options = "--option", "quantize=int8", "--option", 'max_dims={"sequence_length": 512}', "--dim", "batch_size=1"
    files = minilm(), "--inputs", samples, "--out", (out := tmp_path / "out")
    done = lowerdeck("convert", *files, "--target", target, *options, timeout=1500)
    assert done.returncode == 0, done.stderr
    assert_verified(report := Report.load(out))
    assert {1, 32, 512} <= {x["sequence_length"] for x in report.verification.sizes}
    assert report.verification.layers_checked > 60 and report.quantization.snr_db > 15
    assert [x.node for x in report.quantized_ops if x.route == "float"] == []
    for length, least_db in (9, 15), (500, 14):  # Text 16 times as long as the samples scores about 2 dB less.
        feeds = passages("naming", 1, length)
        (actual,), (expected,) = converters.run(out, feeds).values(), onnx_runtime(minilm(), feeds).values()
        assert actual.shape == (1, length, 384) and snr_db(actual, expected) > least_db
