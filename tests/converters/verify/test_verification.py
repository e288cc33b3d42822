"""Verification must be able to fail."""

import os
import subprocess
import sys

import numpy as np
import pytest

import converters
from converters.engines.isolation import EngineError, engine_process
from converters.engines.reference import Reference
from converters.importers.formats import open_source
from converters.ir import TensorType, constant, ops
from converters.ir.types import F32, I64
from converters.pipeline.convert import run_pipeline
from converters.verify.comparison import compare, default_tolerance
from converters.verify.seeded import seeded_inputs
from tests.support.checks import assert_verified, codes
from tests.support.faults import with_faulty_pass
from tests.support.marks import quick_on
from tests.support.models import Net, floats
from tests.support.networks import minilm


def change_one_weight(op, new):
    if op.is_constant and op.shape == (8, 3, 3, 3):
        weights = op.array.copy()
        weights[2, 1, 1, 1] += 0.02
        return constant(weights)
    return None


def swap_an_operator(op, new):
    return ops.average_pool(new[op.operands[0]], window=op.attrs["window"]) if op.prim is ops.pool else None


@quick_on("tosa", "stablehlo", "hexagon")
@pytest.mark.parametrize("fault", [change_one_weight, swap_an_operator])
def test_a_fault_in_a_pass_fails_the_job_and_keeps_the_artifacts(monkeypatch, tmp_path, example, target, fault):
    with_faulty_pass(monkeypatch, fault)
    report = converters.convert(example, target, tmp_path)
    assert (report.status, report.verification.status, codes(report)) == (
        "failed",
        "failed",
        ["verification_mismatch"],
    )
    assert report.verification.outputs[0].error_ratio > 1
    assert converters.run(tmp_path, {"image": floats(1, 3, 16, 16)})["probabilities"].shape == (1, 10)


@pytest.mark.parametrize(("target", "name"), [("tosa", "model.tosa"), ("stablehlo", "model.stablehlo.mlirbc")])
def test_it_is_the_delivered_file_that_runs(tmp_path, example, target, name):
    def damage(report):
        if report.stages[-1].name == "verify":
            (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:500])

    report = run_pipeline(example, target, tmp_path, {}, progress=damage)
    assert (report.verification.status, codes(report)) == ("failed", ["artifact_rejected"])


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda net, x: net.Sqrt(net.Sub(net.Neg(net.Abs(x)), np.float32(1))), "NaN"),
        (lambda net, x: net.Relu(net.Sub(x, np.float32(1e6))), "constant"),
    ],
)
def test_an_output_that_shows_nothing_is_not_verified(tmp_path, build, words):
    net = Net()
    report = converters.convert(net.save(tmp_path / "m.onnx", build(net, net.input("x", [8]))), "stablehlo", tmp_path)
    assert (codes(report), words in report.errors[0].message) == (["not_verified"], True)


def test_a_reference_that_cannot_run_the_model(tmp_path, target):
    net = Net()
    model = net.save(
        tmp_path / "m.onnx",
        net.Conv(net.input("x", [1, 1, 5]), floats(1, 1, 2), dilations=[2], auto_pad="SAME_UPPER"),
    )
    report = converters.convert(model, target, tmp_path)
    assert (report.status, report.verification.status) == ("failed", "unavailable")
    assert "ONNX Runtime" in report.verification.reason and "Dilation" in report.verification.reason
    assert codes(report) == ["not_verified"]


def test_a_wrong_reference_does_not_fail_a_right_artifact(tmp_path):
    net = Net()  # ONNX Runtime leaves dilations out when it works out SAME padding.
    model = net.save(
        tmp_path / "m.onnx",
        net.MaxPool(net.input("x", [1, 1, 6, 6]), kernel_shape=[3, 3], dilations=[2, 2], auto_pad="SAME_UPPER"),
    )
    report = converters.convert(model, "tosa", tmp_path)
    assert_verified(report)
    assert (codes(report, "warning"), report.outputs[0].shape) == (["references_disagree"], [1, 1, 6, 6])


def test_seeded_inputs_suit_minilm():
    source = open_source(minilm())
    graph, _ = source.import_graph({one.name: TensorType(I64, (2, 16)) for one in source.inputs})
    inputs = seeded_inputs(graph)
    assert inputs["input_ids"].min() >= 0 and 1000 < inputs["input_ids"].max() < 30522
    assert set(inputs["token_type_ids"].flat) == {0, 1}
    assert inputs["attention_mask"].tolist() == [[1] * 12 + [0] * 4] * 2


def test_seeded_inputs_respect_offsets_divisors_and_roots(tmp_path):
    net = Net()
    rows = net.Gather(floats(7, 2), net.Add(net.input("positions", [50], np.int64), np.int64(2)))
    quotient = net.Div(np.int32(100), net.input("divisor", [200], np.int32))
    report = converters.convert(
        net.save(tmp_path / "m.onnx", rows, quotient, net.Log(net.input("x", [50]))), "tosa", tmp_path
    )
    assert_verified(report)
    assert codes(report, "warning") == ["narrowed_type"]


@pytest.mark.parametrize(
    ("actual", "expected", "passes"),
    [
        ([1.0005, 2], [1, 2], True),
        ([1.01, 2], [1, 2], False),
        ([np.nan, np.inf, 1], [np.nan, np.inf, 1], True),
        ([np.nan, 1], [0, 1], False),
        ([0, 1], [np.nan, 1], False),
        ([-np.inf, 1], [np.inf, 1], False),
        ([3e38, 1], [np.inf, 1], False),
        ([-3e38, -3e38, 1.1, 2], [-3e38, -3e38, 1, 2], False),  # A mask must not hide the error beside it.
        ([0, 0], [1e-9, 2e-9], False),  # Nor may small values pass by being small.
        ([1], [1, 1], False),
    ],
)
def test_comparison(actual, expected, passes):
    assert compare("y", np.float32(actual), np.float32(expected), default_tolerance([F32])).passed is passes


def test_integers_must_be_equal():
    assert not compare("y", np.int64([2**62 + 1]), np.int64([2**62]), default_tolerance([F32])).passed


def test_an_engine_that_aborts_is_an_error_and_the_next_call_works():
    with pytest.raises(EngineError, match="signal 6"):
        engine_process(os.abort)
    assert engine_process(os.getppid) == os.getpid()


def test_a_reference_is_kept_by_its_inputs_and_a_damaged_file_only_costs_a_run(tmp_path):
    calls = []

    def reference(choice=None):
        made = Reference("test", lambda xs: calls.append(1) or [{"a/../b\0": x["x"] * 2, "names": x["x"]} for x in xs])
        made.keep_results(tmp_path / "model", choice)
        return made

    x = {"x": floats(2, 3)}
    for one in (first := reference(), first, second := reference()):
        np.testing.assert_equal(one.run(x), {"a/../b\0": x["x"] * 2, "names": x["x"]})
    assert (len(calls), first.reused, second.reused) == (1, False, True)
    (kept,) = tmp_path.iterdir()
    kept.write_bytes(kept.read_bytes().replace(x["x"].tobytes(), bytes(24)))
    np.testing.assert_equal(reference().run(x)["names"], x["x"])
    for other in (x["x"].reshape(3, 2), x["x"].view(np.int32), x["x"] + 1):
        reference().run({"x": other})
    reference("a cut").run(x)
    assert len(calls) == 6


def test_the_report_says_where_verification_spent_its_time(example, tmp_path):
    report = converters.convert(example, "tosa", tmp_path)
    seconds = report.verification.seconds
    assert sorted(seconds) == ["compare", "reference", "run", "validate"]
    assert 0 < seconds["reference"] + seconds["run"] <= report.stages[-1].seconds + 0.002


def test_a_fork_during_a_warm_up_can_still_call_an_engine():
    script = """if True:
        import functools, os, signal, time
        from converters.engines.isolation import engine_process
        engine_process.warm_up(functools.partial(time.sleep, 30))
        time.sleep(0.2)
        if os.fork() == 0:
            signal.alarm(20)
            os._exit(engine_process(abs, -7))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "7\n"
