"""Language models through Qualcomm's compiler, under its emulation of the HTP."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime_qnn
import pytest

import converters
from converters.ir import constant, ops
from converters.targets.qnn.language import parts, precision
from tests.support.checks import assert_verified, codes, onnx_runtime
from tests.support.decoders import decoder, runtime_text
from tests.support.encoder_decoders import START, encoder_decoder, runtime_logits
from tests.support.faults import with_faulty_pass
from tests.support.models import Net, floats, integers

PROMPT = [5, 99, 0, 17, 17, 42, 3, 64, 8]
QNN = {"backend": "qnn", "soc": "SM8650"}
GENAI = """
import sys, onnxruntime_genai as genai
genai.register_execution_provider_library("QNNExecutionProvider", sys.argv[1])
model = genai.Model(".")
generator = genai.Generator(model, genai.GeneratorParams(model))
generator.append_tokens(list(map(int, sys.argv[2:])))
for _ in range(6):
    generator.generate_next_token()
    print(generator.get_next_tokens()[0])
"""


def convert(model, out, **options):
    options = {"prefill_chunk": 4, "context_length": 24, "emulation_seconds": 0.04} | options
    return converters.convert(model, "hexagon", out, llm=True, **QNN | options)


def printed_tokens(*command, folder):
    lines = subprocess.check_output(list(map(str, command)), cwd=folder, text=True).splitlines()
    return [int(line) for line in lines if line.isdecimal()]


def operators_in(path):
    return [node.op_type for node in onnx.load(path, load_external_data=False).graph.node]


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    model = decoder(folder, window=7, softcap=4.0, layers=1)
    (folder / "genai_config.json").write_text('{"model": {"eos_token_id": 100}, "search": {"top_k": 7}}')
    assert_verified(report := convert(model, folder / "out"))
    return model, folder / "out", report


def test_weights_stay_packed_and_the_htp_returns_only_new_keys_and_values(chat):
    _, out, report = chat
    assert [(call.entry, call.positions) for call in report.qnn.calls] == [("prefill", 24), ("decode", 24)]
    before, htp, after = report.qnn.calls[1].steps
    assert operators_in(out / htp.compiled_from).count("MatMulNBits") == 6
    assert "GatherBlockQuantized" in operators_in(out / before.file)
    assert operators_in(out / after.file).count("ScatterND") == 2
    returned = [
        [size.dim_value for size in x.type.tensor_type.shape.dim] for x in onnx.load(out / htp.file).graph.output
    ]
    assert sorted(returned) == [[1, 1, 101], [1, 2, 1, 16], [1, 2, 1, 16]]
    assert [path.name for path in out.glob("*.bin")] == [report.qnn.context]
    assert json.loads((out / "genai_config.json").read_text())["search"]["top_k"] == 7
    assert report.cost.dram_bytes == report.qnn.calls[1].dram_bytes > 0
    assert report.verification.kl.artifact < 1e-4 and report.verification.kl.tokens > 3
    assert 0 < report.verification.decoded_tokens < 5  # The time that it was given allows no more.


def test_the_bundles_example_writes_the_runtimes_text(chat):
    model, out, _ = chat
    tokens = printed_tokens(sys.executable, "generate.py", ".", 6, *PROMPT, "--emulate", folder=out)
    assert tokens == runtime_text(model, PROMPT, 6)


@pytest.mark.extended
def test_lowerdeck_and_onnxruntime_genai_write_it_too(chat, tmp_path):
    model, out, _ = chat
    assert converters.generate(out, PROMPT, 6) == (expected := runtime_text(model, PROMPT, 6))
    for path in out.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes() if path.is_file() else b"")
    # The emulation can't load a binary whose graphs share weights, so the provider compiles them anew.
    (config := tmp_path / "genai_config.json").write_text(config.read_text().replace("_ctx.onnx", ".qnn.onnx"))
    python, provider = Path(sys.prefix, "pytorch/bin/python"), onnxruntime_qnn.get_library_path()
    assert printed_tokens(python, "-c", GENAI, provider, *PROMPT, folder=tmp_path) == expected


@pytest.mark.extended
def test_a_text_moves_through_the_tiers_and_the_check_runs_them_all(monkeypatch, tmp_path):
    model, options = decoder(tmp_path, layers=1, positions=512), {"context_length": 512, "prefill_chunk": 32}
    assert_verified(report := convert(model, tmp_path / "out", **options))
    assert [call.positions for call in report.qnn.calls] == [512, 128] * 2
    prompt = np.resize(PROMPT, 126).tolist()
    assert converters.generate(tmp_path / "out", prompt, 5) == runtime_text(model, prompt, 5)

    def only_in_the_longest(op, new):
        return op.with_operands(new[op.operands[0]] * 2) if op.prim is ops.softmax and op.shape[-1] == 513 else None

    with_faulty_pass(monkeypatch, only_in_the_longest)
    assert codes(convert(model, tmp_path / "wrong", diagnose_seconds=0, **options)) == ["verification_mismatch"]


@pytest.mark.extended
def test_a_model_that_is_too_large_for_one_context_is_split(monkeypatch, tmp_path):
    monkeypatch.setattr(parts, "MOST_CONTEXT_BYTES", 32_000)
    assert_verified(
        report := convert(decoder(tmp_path, has_zeros=True, inner=128), out := tmp_path / "out", soc="SM8650,SM8750")
    )
    for binary in report.qnn.binaries:
        assert len(binary.further_contexts) == 1 and all(len(call.steps) == 4 for call in binary.calls)
        assert all((out / name).is_file() for name in (binary.context, *binary.further_contexts))
    assert report.verification.further_chips == ["SM8750"]


@pytest.mark.extended
@pytest.mark.parametrize("takes", ["tokens", "audio"])
def test_an_encoder_decoder_is_quantized_and_its_loss_is_given_as_kl(takes, tmp_path):
    folder, out = encoder_decoder(tmp_path / "model", takes=takes), tmp_path / "out"
    assert_verified(report := convert(folder, out, quantize="w4", max_kl=10))
    kl = report.verification.kl
    assert kl.artifact == pytest.approx(kl.weights_alone, rel=0.1) and kl.weights_alone > 1e-3
    assert not (out / "genai_config.json").exists()
    assert ("Log" in operators_in(out / "host_encode_before.onnx")) == (takes == "audio")


@pytest.mark.extended
def test_the_example_takes_an_encoders_input(tmp_path):
    assert_verified(convert(folder := encoder_decoder(tmp_path / "model"), out := tmp_path / "out"))
    np.save(tmp_path / "source.npy", source := [9, 4, 4, 60, 0])
    flags = "--source", tmp_path / "source.npy", "--emulate"
    tokens = [START, *printed_tokens(sys.executable, "generate.py", ".", 4, START, *flags, folder=out)]
    assert runtime_logits(folder, source, tokens[:-1]).argmax(-1).tolist() == tokens[1:]
    assert json.loads((out / "manifest.json").read_text())["qnn"]["calls"][0]["entry"] == "encode"


@pytest.mark.extended
def test_a_decoders_gelu_is_written_out(tmp_path):
    assert_verified(report := convert(decoder(tmp_path, like_gpt2=True, layers=1), out := tmp_path / "out"))
    assert "Gelu" not in operators_in(out / report.qnn.calls[1].steps[1].compiled_from)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_the_written_out_gelu_is_the_runtimes(approximate, tmp_path):
    net, x = Net(21), np.array([*np.linspace(-9, 9, 1801), -6e4, 6e4], np.float32)
    expected = onnx_runtime(net.save(tmp_path / "m.onnx", net.Gelu(net.feed(x), approximate=approximate)), net.feeds)
    written_out = precision._gelu(constant(x), approximate == "tanh").array
    np.testing.assert_allclose(written_out, *expected.values(), atol=1e-4)


def test_a_chip_that_can_not_share_weights_is_refused(example, tmp_path):
    (refusal,) = convert(example, tmp_path, soc="SM8450").errors
    assert refusal.message == "llm with backend=qnn needs v73 or later, with float16. Use backend=c for SM8450."


@pytest.mark.parametrize(
    "soc", ["SM8650", *(pytest.param(x, marks=pytest.mark.extended) for x in ("SA8295", "SM8450"))]
)
def test_a_model_without_a_cache_keeps_its_blocks_too(soc, tmp_path):
    net, sizes = Net(), {"bits": 4, "block_size": 32, "domain": "com.microsoft"}
    ids = net.feed(np.array([[3, 500, 17]]))
    rows = net.GatherBlockQuantized(integers(np.uint8, 512, 64), ids, floats(512, 4) / 8, **sizes)
    net.save(
        tmp_path / "m.onnx",
        (
            net.MatMulNBits(rows, integers(np.uint8, 2048, 4, 16), floats(2048, 4) / 8, K=128, N=2048, **sizes),
            np.float32,
            None,
        ),
    )
    report = converters.convert(
        tmp_path / "m.onnx", "hexagon", tmp_path / "out", inputs=net.feeds, backend="qnn", soc=soc
    )
    assert_verified(report)
    table, packed = 512 * 128 * 2, 2048 * 128 // 2
    assert (tmp_path / "out" / report.qnn.context).stat().st_size < table + 2 * packed
