import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import converters
from tests.support.checks import assert_job_verified, assert_no_difference, onnx_runtime
from tests.support.iree import run_on_iree
from tests.support.models import floats
from tests.support.networks import MINILM_DIMS, minilm

LIGHT_NETWORKS = Path(onnx.__file__).parent / "backend/test/data/light"
NETWORKS = ["bvlc_alexnet", "densenet121", "inception_v1", "inception_v2", "resnet50", "shufflenet", "squeezenet"]
NETWORKS += ["vgg19", "zfnet512"]
MLIR_TARGETS = {"tosa": "model.tosa.mlir", "stablehlo": "model.stablehlo.mlir"}


@pytest.mark.extended
@pytest.mark.parametrize("target", MLIR_TARGETS)
def test_resnet18_through_the_service_and_iree(server, resnet18, target, tmp_path):
    job = server.convert(resnet18, target)
    assert_job_verified(job)
    text = server.http.get(f"/v1/jobs/{job['id']}/artifacts/{MLIR_TARGETS[target]}").content
    assert re.findall(rb'"\w+\.transpose"\((%\w+)\)', text) == [b"%arg0"]
    counts = next(stage["op_counts"] for stage in job["report"]["stages"] if stage["name"] == "simplify")
    assert (counts["conv"], counts["add"], "multiply" in counts) == (20, 9, False)  # No batch norm is left.

    (tmp_path / "model.mlir").write_bytes(text)
    logits = run_on_iree(tmp_path / "model.mlir", target, image := floats(1, 3, 224, 224))
    np.testing.assert_allclose(logits, onnx_runtime(resnet18, {"image": image})["logits"], atol=1e-3)


@pytest.mark.extended
@pytest.mark.parametrize("target", MLIR_TARGETS)
def test_minilm_through_the_service(server, target):
    job = server.convert(minilm(), target, dims=MINILM_DIMS)
    assert_job_verified(job)
    narrowed = "int32" if target == "tosa" else "int64"
    assert [(x["name"], x["shape"], x["dtype"], x["artifact_dtype"]) for x in job["report"]["inputs"]] == [
        (name, [1, 128], "int64", narrowed) for name in ("input_ids", "attention_mask", "token_type_ids")
    ]


def test_those_are_all_the_light_networks():
    shipped = {path.stem.removeprefix("light_") for path in LIGHT_NETWORKS.glob("*.onnx")}
    assert shipped == set(NETWORKS)


@pytest.mark.extended
@pytest.mark.parametrize("target", MLIR_TARGETS)
@pytest.mark.parametrize("name", NETWORKS)
def test_light_networks(name, target, tmp_path):
    model = LIGHT_NETWORKS / f"light_{name}.onnx"
    report = converters.convert(model, target, tmp_path)
    assert_no_difference(report)  # All their weights are one number, so most give every class the same score.
