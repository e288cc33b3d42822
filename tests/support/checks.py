"""Converts a model, runs what was delivered, and compares it with ONNX Runtime here in the test."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import converters
from converters.targets import TARGETS

ALL_TARGETS = list(TARGETS)


def onnx_runtime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    nodes = (model if isinstance(model, onnx.ModelProto) else onnx.load(model)).graph.node
    if {"QLinearConv", "QLinearMatMul", "QGemm", "MatMulInteger"} & {node.op_type for node in nodes}:
        # Its own way to keep integer products from saturating, which only works with optimizations on.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.add_session_config_entry("session.x64quantprecision", "1")
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.log_severity_level = 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feeds), strict=True))


def snr_db(actual, expected):
    return 10 * np.log10(np.square(expected, dtype=float).sum() / np.square(actual - expected, dtype=float).sum())


def assert_verified(report):
    assert report.status == "succeeded", [str(found) for found in report.diagnostics]
    assert report.verification.status == "passed", report.verification


def assert_no_difference(report):
    """For a test whose outputs may be constant or NaN, or whose branches no sample reaches."""
    assert report.verification.status in ("passed", "inconclusive"), [str(found) for found in report.diagnostics]
    assert set(codes(report)) <= {"not_verified"}


def assert_job_verified(job):
    assert (job["status"], job["report"]["verification"]["status"]) == ("succeeded", "passed"), job["report"][
        "diagnostics"
    ]
    assert "verification_inconclusive" not in [found["code"] for found in job["report"]["diagnostics"]]


def convert_and_run(model, feeds, target, may_show_little=False, **options):
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "model.onnx"))
        report = converters.convert(path, target, Path(folder, "out"), inputs=feeds, **options)
        if may_show_little:
            assert_no_difference(report)
        else:
            assert report.status == "succeeded", [str(found) for found in report.diagnostics]
        return report, converters.run(Path(folder, "out"), feeds)


def assert_same(actual, expected, tolerance=2e-5):
    assert list(actual) == list(expected)
    for name, want in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (want.dtype, want.shape)
        if want.dtype.kind == "f":
            np.testing.assert_allclose(actual[name], want, rtol=tolerance, atol=tolerance, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], want, err_msg=name)


def assert_like_runtime(net, outputs, target, tolerance=2e-5, **options):
    model = net.model(*([outputs] if isinstance(outputs, str) else outputs))
    report, actual = convert_and_run(model, net.feeds, target, **options)
    assert_same(actual, onnx_runtime(model, net.feeds), tolerance)
    return report


def codes(report, severity="error"):
    return [found.code for found in report.diagnostics if found.severity == severity]
