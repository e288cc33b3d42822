import re
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

import converters
from tests.support.checks import assert_verified, codes
from tests.support.marks import extended
from tests.support.networks import MINILM_DIMS, minilm
from tests.support.quantized import FORMS, quantized_copy

SHAPES = {"resnet18": (1, 3, 224, 224), "depthwise_network": (1, 3, 96, 96)}


@pytest.fixture
def network(request):
    return request.getfixturevalue(request.param), SHAPES[request.param]


@pytest.mark.extended
@pytest.mark.parametrize(
    ("network", "form", "target"), list(product(SHAPES, FORMS, ("tosa", "stablehlo"))), indirect=["network"]
)
def test_quantized_networks_verify(network, form, target, tmp_path):
    report = converters.convert(quantized_copy(*network, form), target, tmp_path)
    assert_verified(report)
    assert "verification_inconclusive" not in codes(report, "warning")
    assert {entry.route for entry in report.quantized_ops if "Conv" in entry.op} == {"integer"}


@pytest.mark.parametrize(
    ("network", "form"),
    [case if case == ("depthwise_network", "qdq-int8") else extended(*case) for case in product(SHAPES, FORMS)],
    indirect=["network"],
)
def test_profile_int_has_no_float_and_vela_places_every_operator(network, form, tmp_path):
    assert_verified(converters.convert(quantized_copy(*network, form), "tosa", tmp_path, profile="int"))
    assert not re.search(r"[x<]f(16|32)>", (tmp_path / "model.tosa.mlir").read_text())
    command = [Path(sys.executable).with_name("vela"), "model.tosa", "--accelerator-config", "ethos-u85-256"]
    summary = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert re.search(r"CPU operators = 0 ", summary) and re.search(r"NPU operators = [1-9]", summary), summary


@pytest.mark.extended
def test_batch_norms_that_the_quantizer_left_stay_integer(resnet18, tmp_path):
    model = quantized_copy(resnet18, SHAPES["resnet18"], "qdq-int8", prepare=False)
    assert_verified(converters.convert(model, "tosa", tmp_path, profile="int"))


@pytest.mark.extended
@pytest.mark.parametrize("network", SHAPES, indirect=True)
def test_quantized_types(network, tmp_path):
    assert_verified(
        converters.convert(quantized_copy(*network, "qdq-int8"), "stablehlo", tmp_path, quantized_types=True)
    )
    convolutions = re.findall(r'"stablehlo.convolution".*', (tmp_path / "model.stablehlo.mlir").read_text())
    assert convolutions and all(line.count("!quant.uniform") == 3 for line in convolutions)


@pytest.mark.extended
@pytest.mark.parametrize("target", ["tosa", "stablehlo"])
def test_dynamically_quantized_minilm(server, target):
    job = server.convert(minilm("model_quantized.onnx"), target, dims=MINILM_DIMS)
    assert (job["status"], job["report"]["verification"]["status"]) == ("succeeded", "passed"), job["report"][
        "diagnostics"
    ]
    assert (
        sum(entry["op"] == "MatMulInteger" and entry["route"] == "integer" for entry in job["report"]["quantized_ops"])
        == 36
    )
