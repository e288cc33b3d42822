"""The dense layers of language models: what fuses into them, what they read, and which unit computes them."""

import numpy as np
import onnx
import pytest

import converters
from tests.support.checks import assert_verified
from tests.support.decoders import decoder
from tests.support.marks import extended
from tests.support.mixtures import Mixture
from tests.support.models import Net, floats
from tests.support.opencl import assert_right, build, under_oclgrind

LIKE_GPT2 = {"style": "written_out", "like_gpt2": True, "hidden": 128, "inner": 256}


def convert(model, target, **options):
    assert_verified(report := converters.convert(model, target, model.parent / "out", **options))
    return report


def decode_steps(report, *kernels):
    return [step for step in report.kernels if step.entry == "decode" and (not kernels or step.kernel in kernels)]


def stored_bytes(folder):
    return (folder / "out/weights.bin").stat().st_size


@pytest.mark.parametrize("bits", [None, extended(4)])
def test_adreno_fuses_norms_biases_activations_and_the_embedding(bits, tmp_path):
    """With this offset, a variance that is taken as E[x²] − E[x]² would be off by a percent."""
    model = decoder(tmp_path, **LIKE_GPT2, layers=2, bits=bits, offset=300)
    report = convert(model, "adreno", llm=True, prefill_chunk=4)
    assert len(decode_steps(report, "projection")) == 2 * 4 + 1
    apart = [
        step for step in decode_steps(report) if step.kernel not in ("projection", "write_cache", "cached_attention")
    ]
    assert all(step.bytes_moved < 128 for step in apart)  # These look up the rotary angles.
    assert stored_bytes(tmp_path) < 1.1 * model.stat().st_size


@pytest.mark.parametrize("shape", [{"hidden": 48, "block": 16, "offset": 300}, extended({"dtype": np.float16})])
def test_hexagon_has_layer_norms_biases_and_gelu_on_its_vector_unit(shape, tmp_path):
    model = decoder(tmp_path, **LIKE_GPT2 | shape, layers=1)
    report = convert(model, "hexagon", llm=True, prefill_chunk=4)
    assert len(decode_steps(report, "hvx_projection")) == 4 + 1
    scalar = [node for step in decode_steps(report, "loops") for node in step.nodes]
    assert not [node for node in scalar if node.startswith(("layernorm", "gelu", "matmul"))]
    assert sum(step.packets for step in decode_steps(report) if "gelu" in "".join(step.nodes)) < 6 * 256
    assert stored_bytes(tmp_path) < 1.3 * model.stat().st_size


def test_a_packed_models_float_layers_are_vector_code_and_keep_their_precision(tmp_path):
    """The filter bank's outputs span 100 dB in each row, so their logarithms show any error of fixed point."""
    net, random = Net(), np.random.default_rng(0)
    spectrum, signal = net.input("spectrum", [40, 100]), net.input("signal", [1, 24, 141])
    bank = np.maximum(1 - np.abs(np.arange(100)[:, None] - np.linspace(0, 99, 20)) / 5, 0).astype(np.float32)
    mel = net.Log(net.MatMul(spectrum, bank, name="bank"))
    features = net.Conv(signal, floats(40, 24, 3), floats(40), strides=[2], pads=[1, 1], name="conv")
    mixed = net.MatMul(net.Transpose(features, perm=[0, 2, 1]), floats(40, 50), name="kept")
    model = net.save(tmp_path / "model.onnx", mel, mixed, net.MatMul(mixed, floats(50, 64)))
    powers = (random.random((40, 100)) + 0.1) * np.logspace(5, -5, 100)
    inputs = {"spectrum": powers.astype(np.float32), "signal": floats(1, 24, 141)}
    report = convert(model, "hexagon", quantize="w4", keep_float=["bank", "kept"], inputs=inputs)
    assert all(output.snr_db > 120 for output in report.verification.outputs)
    for name in ("conv", "kept"):
        assert [step.kernel for step in report.kernels if step.multiply_adds and name in step.nodes] == [
            "hvx_projection"
        ]
    assert "scalar_float" not in [found.code for found in report.diagnostics]


@pytest.mark.extended
@pytest.mark.parametrize(("target", "cost"), [extended("adreno", "bytes_moved"), ("hexagon", "packets")])
@pytest.mark.parametrize("form", [{"bits": 4, "block": 32}, extended({"is_written_out": True})])
def test_a_token_costs_what_its_chosen_experts_do(target, cost, form, tmp_path):
    totals, sizes = [], []
    for experts in (2, 16):
        model = decoder(tmp_path / str(experts), layers=1, mixture=Mixture(experts=experts, inner=128, **form))
        steps = decode_steps(convert(model, target, llm=True, prefill_chunk=4), "experts", "hvx_experts")
        totals.append(sum(getattr(step, cost) for step in steps))
        sizes.append(stored_bytes(model.parent))
        assert len(steps) == 2
        assert sizes[-1] < 1.2 * model.stat().st_size
    assert sizes[1] > 4 * sizes[0]
    assert totals[1] < 1.25 * totals[0]


@pytest.mark.extended
@pytest.mark.parametrize(
    ("target", "is_written_out", "quantize"),
    [("stablehlo", True, "w4"), extended("hexagon", False, "w4"), extended("adreno", True, "auto")],
)
def test_the_quantizer_packs_the_experts_and_leaves_their_router(target, is_written_out, quantize, tmp_path):
    mixture = Mixture(experts=16, inner=48, is_written_out=is_written_out)
    model = decoder(tmp_path, layers=1, bits=None, mixture=mixture)
    report = convert(model, target, llm=True, quantize=quantize, prefill_chunk=4)
    (router,) = (layer for layer in report.quantization.layers if layer.precision == "float" and "router" in layer.node)
    assert "chooses experts" in router.reason
    exported = tmp_path / "out/model.quantized.onnx"
    assert max(stored_bytes(tmp_path), exported.stat().st_size) < model.stat().st_size / 2.5
    assert "MoE" not in {node.op_type for node in onnx.load(exported).graph.node}


@pytest.mark.extended
def test_adrenos_layer_norms_and_experts_are_clean_in_any_group(tmp_path):
    sizes = {"layers": 1, "hidden": 32, "heads": 2, "vocabulary": 40}
    model = decoder(tmp_path, **sizes, like_gpt2=True, mixture=Mixture(inner=16, bits=4))
    convert(model, "adreno", llm=True, prefill_chunk=3, context_length=16, precision="fp16")
    build(tmp_path / "out")
    for most in ("2", "256"):
        assert_right(under_oclgrind(tmp_path / "out", OCLGRIND_MAX_WGSIZE=most, OCLGRIND_DATA_RACES="1"))
