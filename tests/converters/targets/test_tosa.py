import json
import subprocess

import pytest

import converters
from converters.engines import tosa
from converters.engines.isolation import EngineError
from tests.support.checks import assert_like_runtime, assert_verified
from tests.support.models import Net, floats


def test_the_flatbuffer_is_version_1_0_with_the_sources_names(tmp_path, example):
    assert_verified(converters.convert(example, "tosa", tmp_path))
    command = [
        tosa.tool("flatc"),
        "--json",
        "--strict-json",
        "--defaults-json",
        "--raw-binary",
        tosa.tool("tosa.fbs"),
        "--",
        "model.tosa",
    ]
    subprocess.run(command, cwd=tmp_path, check=True)
    graph = json.loads((tmp_path / "model.json").read_text())
    assert graph["version"] == {"_major": 1, "_minor": 0, "_patch": 0, "_draft": False}
    (block,) = graph["regions"][0]["blocks"]
    assert (block["inputs"], block["outputs"]) == (["image"], ["probabilities"])
    assert "target_env" not in (tmp_path / "model.tosa.mlir").read_text()


def test_validation_can_fail(tmp_path, example):
    converters.convert(example, "tosa", tmp_path, verify=False)
    text, flatbuffer = tmp_path / "model.tosa.mlir", tmp_path / "model.tosa"
    with pytest.raises(EngineError, match="pro_fp"):
        tosa.validate(text, flatbuffer, "pro_int")
    text.write_text(text.read_text().replace("tosa.exp", "tosa.tanh"))
    with pytest.raises(EngineError, match="different programs"):
        tosa.validate(text, flatbuffer, "pro_int,pro_fp")


def test_more_operands_than_the_level_allows():
    net = Net()
    x = net.feed(floats(2, 1))
    assert_like_runtime(net, net.Concat(*(net.Add(x, floats(1, seed=i)) for i in range(70)), axis=1), "tosa")


@pytest.mark.parametrize("shape", [[1] * 7, [0, 2]])
def test_tensors_that_tosa_cannot_hold_are_refused_by_name(tmp_path, shape):
    net = Net()
    report = converters.convert(
        net.save(tmp_path / "m.onnx", net.Relu(net.input("x", shape), outputs=["y"])), "tosa", tmp_path
    )
    assert [(found.node, found.code) for found in report.errors] == [
        ("x", "not_legalizable"),
        ("y", "not_legalizable"),
    ]
