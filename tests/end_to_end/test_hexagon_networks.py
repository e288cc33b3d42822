import pytest

import converters
from tests.support import networks
from tests.support.checks import assert_verified, codes
from tests.support.networks import MINILM_DIMS, minilm
from tests.support.quantized import quantized_copy


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "size", "form"),
    [("resnet18", 224, "qdq-int8"), ("depthwise_network", 96, "qdq-uint8"), ("depthwise_network", 96, "qoperator")],
)
def test_quantized_networks_under_the_emulator_through_the_service(request, server, name, size, form):
    report = server.convert(quantized_copy(request.getfixturevalue(name), (1, 3, size, size), form), "hexagon")[
        "report"
    ]
    assert (report["status"], report["verification"]["status"], report["diagnostics"]) == ("succeeded", "passed", [])
    assert "qemu-hexagon" in report["verification"]["engine"]
    assert {op["route"] for op in report["quantized_ops"] if "Conv" in op["op"]} == {"kernel"}
    assert all(step["packets"] for step in report["kernels"])


@pytest.mark.extended
def test_the_same_network_through_integer_primitives(depthwise_network, tmp_path):
    report = converters.convert(
        quantized_copy(depthwise_network, (1, 3, 96, 96), "qdq-uint8"), "hexagon", tmp_path, canonicalize_qnn=True
    )
    assert_verified(report)
    assert {op.route for op in report.quantized_ops} == {"integer"}
    kernels = {step.kernel for step in report.kernels}
    assert "hvx_loops" in kernels and not any(name.startswith(("hvx_conv", "hvx_depthwise")) for name in kernels)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "options"),
    [("resnet18", {}), ("minilm", {}), ("resnet18", {"backend": "qnn"}), ("minilm", {"backend": "qnn"})],
    ids=str,
)
def test_float_networks(request, resnet18, tmp_path, name, options):
    model, dims = (resnet18, {}) if name == "resnet18" else (minilm(), MINILM_DIMS)
    assert_verified(report := converters.convert(model, "hexagon", tmp_path, dims=dims, **options))
    assert ("HTP emulation" if options else "host build") in report.verification.engine
    assert "verification_inconclusive" not in codes(report, "warning")


@pytest.mark.extended
@pytest.mark.parametrize("name", ["resnet18", "minilm"])
def test_float_networks_under_the_emulator_at_a_small_size(tmp_path, name):
    model, dims = (
        (networks.resnet18(tmp_path / "m.onnx", 32), {})
        if name == "resnet18"
        else (minilm(), MINILM_DIMS | {"sequence_length": 4})
    )
    assert_verified(report := converters.convert(model, "hexagon", tmp_path, dims=dims))
    assert "qemu-hexagon" in report.verification.engine
