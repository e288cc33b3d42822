"""`lowerdeck verify MODEL DIR`."""

import json

import numpy as np
import onnx
import pytest

import converters
from tests.support.marks import extended
from tests.support.models import Net, floats
from tests.support.servers import lowerdeck


def contents(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in [folder, *folder.rglob("*")]
    }


@pytest.fixture(scope="module")
def retrained(example):
    model = onnx.load(example)
    tensor = max(model.graph.initializer, key=lambda x: np.prod(x.dims))
    tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) * np.float32(1.1), tensor.name))
    onnx.save(model, path := example.with_name("retrained.onnx"))
    return path


@pytest.mark.parametrize("target", ["tosa", *map(extended, ("stablehlo", "hexagon", "adreno"))])
def test_the_verdict_is_the_exit_status_and_the_folder_stays(example, retrained, target, tmp_path):
    converters.convert(example, target, out := tmp_path / "out", verify=False)
    np.savez(samples := tmp_path / "samples.npz", image=floats(3, 3, 16, 16))
    before = contents(out)
    right, wrong = lowerdeck("verify", example, out, "--inputs", samples, "--json"), lowerdeck("verify", retrained, out)
    check = json.loads(right.stdout)["verification"]
    assert (right.returncode, check["status"], check["samples"], check["inputs"]) == (0, "passed", 3, "given")
    assert (wrong.returncode, "verification_mismatch" in wrong.stderr, "top-1" in wrong.stdout) == (3, True, True)
    assert contents(out) == before


@pytest.mark.extended
def test_what_can_not_be_compared(example, tmp_path):
    converters.convert(example, "tosa", out := tmp_path / "out", verify=False)
    net = Net()
    other_input = net.save(tmp_path / "a.onnx", net.Relu(net.input("x", [4])))
    net = Net()
    other_shape = net.save(tmp_path / "b.onnx", net.Relu(net.input("image", [4])))
    net = Net()
    other_output = net.save(tmp_path / "c.onnx", net.Relu(net.input("image", [1, 3, 16, 16])))
    for model in (other_input, other_shape, other_output):
        done = lowerdeck("verify", model, out)
        assert (done.returncode, "wrong_model" in done.stderr) == (1, True), done.stderr
    assert lowerdeck("verify", example, tmp_path).returncode == 2
    assert lowerdeck("verify", tmp_path / "missing.onnx", out).returncode == 2


@pytest.mark.parametrize("damage", ["cut", extended("removed")])
def test_a_damaged_artifact_fails(example, tmp_path, damage):
    converters.convert(example, "stablehlo", tmp_path, verify=False)
    artifact = tmp_path / "model.stablehlo.mlirbc"
    artifact.write_bytes(artifact.read_bytes()[:400]) if damage == "cut" else artifact.unlink()
    done = lowerdeck("verify", example, tmp_path)
    assert (done.returncode, "bundle_changed" in done.stderr, "artifact_rejected" in done.stderr) == (3, True, True)


@pytest.mark.extended
def test_the_bundles_options_apply(tmp_path):
    net = Net()
    scaled = net.Mul(net.input("x", ["batch", "length"]), net.input("gain", []), outputs=["scaled"])
    model = net.save(tmp_path / "m.onnx", net.Multinomial(scaled))
    options = {"cut_outputs": ["scaled"], "fixed_inputs": {"gain": 2}}
    converters.convert(model, "tosa", tmp_path / "bound", inputs={"x": floats(2, 5)}, **options)
    converters.convert(model, "stablehlo", tmp_path / "open", dynamic=True, **options)
    for folder in ("bound", "open"):
        done = lowerdeck("verify", model, tmp_path / folder)
        assert (done.returncode, "verification passed" in done.stdout) == (0, True), done.stderr


@pytest.mark.extended
def test_a_bundle_that_was_quantized_here_is_tied_to_its_float_model(example, retrained, tmp_path):
    converters.convert(example, "tosa", tmp_path, inputs={"image": floats(4, 3, 16, 16)}, quantize="int8")
    statuses = [
        lowerdeck("verify", x, tmp_path).returncode for x in (example, tmp_path / "model.quantized.onnx", retrained)
    ]
    assert statuses == [0, 0, 1]
