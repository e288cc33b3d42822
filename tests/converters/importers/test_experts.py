"""Mixtures of experts: ONNX Runtime's MoE and QMoE, and the gathered matrices that PyTorch exports."""

import numpy as np
import pytest
from hypothesis import strategies as st

import converters
from tests.support.checks import assert_verified
from tests.support.marks import extended
from tests.support.mixtures import Mixture, mixture_of_experts
from tests.support.models import Net
from tests.support.properties import swept

TARGETS = ["adreno", "hexagon", "stablehlo", extended("tosa")]
GPT_OSS = {"bits": 4, "block": 32, "activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 1.5}
PHI = {"bits": 8, "activation": "silu", "fusion": 0, "has_third": True, "use_sparse_mixer": 1, "has_biases": False}


def layer(folder, tokens=5, hidden=64, **settings):
    net, attributes = Net(), {name: x for name, x in settings.items() if name not in Mixture.__annotations__}
    shape = Mixture(**{name: x for name, x in settings.items() if name not in attributes}, attributes=attributes)
    x, logits = net.input("x", [1, tokens, hidden]), net.input("logits", [tokens, shape.experts])
    mixed = mixture_of_experts(net, x, logits, hidden, shape, np.random.default_rng(3))
    return net.save(folder / "model.onnx", (mixed, np.float32, [1, tokens, hidden]))


@st.composite
def mixtures(draw):
    bits, experts = draw(st.sampled_from([None, 2, 4, 8])), draw(st.integers(2, 6))
    block = draw(st.sampled_from([0, 16, 32])) if bits else 0
    activation, fusion, has_third = draw(
        st.sampled_from(
            [(name, 0, False) for name in ("relu", "gelu", "silu", "identity")]
            + [("swiglu", 1, False), ("swiglu", 2, False), ("swiglu", 0, True), ("silu", 0, True)]
        )
    )
    return {
        "tokens": draw(st.integers(1, 11)),
        "hidden": (block or 8) * draw(st.integers(1, 5)),
        "inner": (block or 8) * draw(st.integers(1, 5)),
        "experts": experts,
        "k": draw(st.integers(1, experts)),
        "bits": bits,
        "block": block,
        "activation": activation,
        "fusion": fusion,
        "has_third": has_third,
        "has_biases": draw(st.booleans()),
        "has_zeros": bool(block) and draw(st.booleans()),
        "normalize_routing_weights": draw(st.integers(0, 1)),
    }


@pytest.mark.parametrize("target", TARGETS)
@swept(mixtures(), examples=1, quick=[(GPT_OSS | {"tokens": 9},)], further=[(PHI,), ({"tokens": 1, "inner": 40},)])
def test_mixtures_of_any_form(target, tmp_path_factory, settings):
    folder = tmp_path_factory.mktemp("mixture")
    assert_verified(converters.convert(layer(folder, **settings), target, folder / "out"))


def test_phi_moes_mixer_weighs_an_expert_against_its_close_rivals(tmp_path):
    """ONNX Runtime's CPU kernel ignores the attribute, so the weights here are worked out from transformers' rule."""
    net, eye = Net(), np.eye(16, dtype=np.float32)
    x, logits = net.input("x", [1, 16]), net.input("logits", [1, 4])
    by_expert = np.stack([eye * np.eye(16, dtype=np.float32)[expert] for expert in range(4)])
    settings = {"k": 2, "activation_type": "identity", "use_sparse_mixer": 1, "domain": "com.microsoft"}
    mixed = net.MoE(x, logits, by_expert, "", by_expert, **settings)
    inputs = {"x": np.ones((1, 16), np.float32), "logits": np.array([[9.75, 10, 1, 9.9]], np.float32)}
    model = net.save(tmp_path / "model.onnx", (mixed, np.float32, [1, 16]))
    assert_verified(converters.convert(model, "stablehlo", tmp_path / "out", inputs=inputs))
    (got,) = converters.run(tmp_path / "out", inputs).values()
    # 9.9 is within 2% of 10, and 9.75 only of 9.9.
    np.testing.assert_allclose(got.ravel()[:4], [0, 1 / (1 + np.exp(-0.1)), 0, 1 / (1 + np.exp(-0.15))], atol=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {"has_router_weights": True, "bits": 4},
        {"bits": 8, "block": 16},
        {"bits": 2, "block": 32, "inner": 64, "has_zeros": True},
        PHI,
    ],
)
def test_forms_that_onnx_runtime_routes_or_rounds_in_its_own_way(settings, tmp_path):
    assert_verified(converters.convert(layer(tmp_path, **settings), "stablehlo", tmp_path / "out"))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"bits": 4, "weights_prepacked": 1}, "a form for CUDA"),
        ({"bits": 4, "quant_type": "fp4"}, "a form for CUDA"),
        ({"k": 9}, "can't choose 9 of 4 experts"),
        ({"fusion": 0}, "either swiglu_fusion or a third layer"),
    ],
)
def test_refusals_name_their_cause(settings, reason, tmp_path):
    (refusal,) = converters.convert(layer(tmp_path, **settings), "stablehlo", tmp_path / "out").errors
    assert reason in refusal.message
