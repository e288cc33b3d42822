"""A job succeeds only if its check passed and showed something."""

import json
import os

import numpy as np
from junitparser import Failure, JUnitXml

import converters
from converters.pipeline.recheck import recheck
from tests.support.checks import assert_verified, codes
from tests.support.models import Net, floats
from tests.support.servers import lowerdeck

F = np.float32


def all_nan(path):
    net = Net()
    return net.save(path, net.Sqrt(net.Sub(F(-1), net.Abs(net.input("x", [4, 4])))))


def assert_not_verified(report, words, status="inconclusive"):
    assert (report.status, report.verification.status, codes(report)) == ("failed", status, ["not_verified"])
    assert words in report.errors[0].message and "verify=false" in report.errors[0].hint


def test_an_output_of_nan_shows_nothing_and_the_artifact_is_kept(tmp_path):
    report = converters.convert(model := all_nan(tmp_path / "m.onnx"), "tosa", tmp_path / "out")
    assert_not_verified(report, "is NaN on both sides")
    assert (tmp_path / "out/model.tosa").exists() and report.repro is None
    assert converters.convert(model, "tosa", tmp_path / "out", verify=False).status == "succeeded"


def test_an_output_that_is_mostly_rounding_noise_shows_nothing(tmp_path):
    net = Net()
    x = net.Add(net.input("x", [64]), F(3000))
    model = net.save(tmp_path / "m.onnx", net.Sub(net.Mul(net.Softplus(x), F(1.001)), F(3003)))
    options = {"inputs": {"x": floats(64)}, "backend": "qnn"}
    assert_not_verified(
        converters.convert(model, "hexagon", tmp_path / "out", **options), "above its own rounding noise"
    )


def test_an_output_that_the_graph_makes_constant_is_no_cause(tmp_path):
    net = Net()
    x = net.input("x", [3, 1])
    outputs = net.Softmax(x), net.ConstantOfShape(net.Shape(x)), net.Mul(net.Tanh(x), F(0)), net.Neg(x)
    assert_verified(converters.convert(net.save(tmp_path / "m.onnx", *outputs), "tosa", tmp_path / "out"))


def test_given_samples_that_leave_an_output_constant_are_completed(tmp_path):
    net = Net()
    model = net.save(tmp_path / "m.onnx", net.Relu(net.input("x", [8])))
    assert_verified(report := converters.convert(model, "tosa", tmp_path / "out", inputs={"x": np.full(8, -1, F)}))
    assert (report.verification.samples, report.verification.added_samples) == (2, 1)


def test_the_wrong_model_does_not_pass_for_lack_of_an_emulator(monkeypatch, tmp_path):
    models = []
    for seed in (0, 1):
        net = Net()
        models.append(net.save(tmp_path / f"{seed}.onnx", net.Mul(net.input("x", [8]), floats(8, seed=seed))))
    converters.convert(models[0], "hexagon", tmp_path / "out", verify=False)
    monkeypatch.setenv("PATH", os.devnull)
    assert_not_verified(recheck(models[1], tmp_path / "out", tmp_path / "check", None), "qemu-hexagon", "unavailable")


def test_an_edit_of_code_that_the_engine_does_not_run_is_not_verified(tmp_path, example):
    converters.convert(example, "hexagon", out := tmp_path / "out", verify=False)
    (out / "host.c").write_text("/* Nothing is left. */")
    assert_not_verified(recheck(example, out, tmp_path / "check", None), "host.c changed")


def test_the_exit_status_junit_and_the_summary_agree(tmp_path, server):
    model = all_nan(tmp_path / "m.onnx")
    for where in ([], ["--server", server.url]):
        done = lowerdeck("convert", model, "--target", "tosa", "--out", tmp_path / "out", *where)
        assert (done.returncode, "not_verified" in done.stderr) == (5, True)
        assert (tmp_path / "out/model.tosa").exists()
    assert lowerdeck("verify", model, tmp_path / "out").returncode == 5

    (tmp_path / "batch.json").write_text(json.dumps({"models": ["m.onnx"], "targets": ["tosa"]}))
    done = lowerdeck("batch", tmp_path / "batch.json", "--out", results := tmp_path / "results", "--server", server.url)
    ((case,),) = JUnitXml.fromfile(str(results / "junit.xml"))
    assert (done.returncode, type(case.result[0]), case.result[0].type) == (5, Failure, "not_verified")
    assert "1 not verified" in (results / "summary.md").read_text()
