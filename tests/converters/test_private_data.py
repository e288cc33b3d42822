"""What people ship and share holds neither their samples nor, in a reproducer, their weights."""

import os

import numpy as np
import pytest

import converters
from converters.ir import ops
from tests.support.checks import assert_verified, codes
from tests.support.faults import with_faulty_pass
from tests.support.models import Net, floats
from tests.support.servers import lowerdeck
from tests.support.tflite import Tflite

SAMPLE, WEIGHTS = floats(4, 8, seed=71), floats(8, 8, seed=72)


def files_with(array, folder):
    """Returns the files that hold four neighbouring numbers of the array or its transpose, as bytes or in hex."""
    runs = [np.ascontiguousarray(x).ravel()[:4].tobytes() for x in (array, array.T)]
    forms = [form for run in runs for form in (run, run.hex().encode(), run.hex().upper().encode())]
    return {x.name for x in folder.rglob("*") if x.is_file() and any(form in x.read_bytes() for form in forms)}


@pytest.fixture(scope="module", params=["onnx", "tflite", "stablehlo", "tosa"])
def layer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("layer")
    if request.param == "tflite":
        net = Tflite()
        return net.save(folder / "m.tflite", net.op("MUL", net.input("x", [8, 8]), WEIGHTS, name="culprit"))
    net = Net()
    model = net.save(folder / "m.onnx", net.Mul(net.input("x", [8, 8]), WEIGHTS, name="culprit"))
    if request.param == "onnx":
        return model
    converters.convert(model, request.param, folder, verify=False)
    return folder / f"model.{request.param}.mlir"


@pytest.mark.parametrize("target", ["hexagon", "adreno"])
@pytest.mark.parametrize("options", [{}, {"max_dims": {"rows": 4}}], ids=["static", "bounded"])
def test_a_sample_goes_into_a_bundle_only_on_request(tmp_path, target, options):
    net = Net()
    model = net.save(tmp_path / "m.onnx", net.Tanh(net.input("x", ["rows", 8])))
    for choice, holders in (({}, set()), ({"sample_data": "own"}, {"sample.bin"})):
        assert_verified(converters.convert(model, target, tmp_path / "out", inputs={"x": SAMPLE}, **options, **choice))
        assert (tmp_path / "out/sample.bin").exists() and files_with(SAMPLE, tmp_path / "out") == holders


def test_a_reproducer_has_seeded_weights_and_inputs(layer, monkeypatch, tmp_path):
    with_faulty_pass(
        monkeypatch, lambda op, new: ops.add(*map(new.get, op.operands)) if op.prim is ops.multiply else None
    )
    sample = floats(8, 8, seed=73)
    report = converters.convert(layer, "stablehlo", tmp_path, inputs={"x": sample})
    assert (report.repro.data, "culprit" in report.repro.nodes) == ("seeded", True)
    assert files_with(WEIGHTS, tmp_path) == {"model.stablehlo.mlir", "model.stablehlo.mlirbc"}
    assert files_with(sample, tmp_path) == set()
    again = converters.convert(
        tmp_path / report.repro.model, "stablehlo", tmp_path / "again", inputs=tmp_path / "repro.npz"
    )
    assert codes(again) == ["verification_mismatch"]


def test_a_fault_that_needs_the_users_data_is_reproduced_only_on_request(monkeypatch, tmp_path):
    def wrong_for_huge_values(op, new):
        return ops.minimum(op.with_operands(*map(new.get, op.operands)), 1e6) if op.prim is ops.multiply else None

    with_faulty_pass(monkeypatch, wrong_for_huge_values)
    net = Net()
    model, sample = net.save(tmp_path / "m.onnx", net.Mul(net.input("x", [8, 8]), WEIGHTS)), floats(8, 8) * 1e7
    report = converters.convert(model, "tosa", out := tmp_path / "out", inputs={"x": sample})
    assert (report.repro, codes(report, "warning"), list(out.glob("repro*"))) == (None, ["no_reproducer"], [])
    report = converters.convert(model, "tosa", out, inputs={"x": sample}, repro_data="own")
    assert (report.repro.data, files_with(sample, out)) == ("own", {"repro.npz"})


def test_onnx_runtime_starts_no_telemetry(tmp_path, example):
    """With telemetry on, it keeps a session file among the temporary files, and a device id in the home folder."""
    (home := tmp_path / "home").mkdir()
    environment = {
        name: x for name, x in os.environ.items() if name not in ("ORT_DISABLE_TELEMETRY", "XDG_CACHE_HOME", "CI")
    }
    environment |= {"HOME": str(home), "TMPDIR": str(home)}
    assert lowerdeck("convert", example, "--target", "tosa", "--out", tmp_path / "out", env=environment).returncode == 0
    assert [path for path in home.rglob("*") if path.is_file()] == []
