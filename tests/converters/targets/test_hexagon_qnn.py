import sys

import onnx
import pytest

import converters
from converters.targets.hexagon import qnn_source
from tests.support.checks import assert_verified, codes
from tests.support.models import Net, floats
from tests.support.quantized import assert_within, every, grid


@pytest.mark.parametrize("arch", ["v68", "v69", "v73"])
def test_a_context_binary_and_its_wrapper(tmp_path, example, arch):
    report = converters.convert(
        example, "hexagon", tmp_path, backend="qnn", arch=arch, quantize="int8", inputs={"image": floats(4, 3, 16, 16)}
    )
    assert_verified(report)
    assert {"model_ctx.onnx", "model_ctx_qnn.bin"} <= {artifact.name for artifact in report.artifacts}
    assert [node.op_type for node in onnx.load(tmp_path / "model_ctx.onnx").graph.node] == ["EPContext"]


@pytest.mark.parametrize("alone", [False, True])
def test_rejected_nodes_are_listed(tmp_path, alone):
    net = Net()
    x = net.input("x", [2, 3])
    y = net.Erf(x, name="first") if alone else net.Erf(net.Tanh(net.Erf(net.Relu(x), name="first")), name="second")
    report = converters.convert(net.save(tmp_path / "m.onnx", y), "hexagon", tmp_path, backend="qnn")
    assert sorted(found.node for found in report.errors) == ["first", "second"][: 2 - alone]
    assert not (tmp_path / "model_ctx.onnx").exists()


def two_readings():
    net = Net()
    x = net.feed(every("uint8")[None])
    readings = (net.DequantizeLinear(x, *grid(scale, zero, "uint8")) for scale, zero in ((0.02, 120), (0.03, 140)))
    return net, net.QuantizeLinear(net.Sub(*readings), *grid(0.04, 110, "uint8"))


def test_one_tensor_read_with_two_scales():
    assert_within(1, *two_readings(), "hexagon", backend="qnn")


def test_verification_sees_that_fault_without_the_rewrite(monkeypatch, tmp_path):
    monkeypatch.setattr(qnn_source, "separate_encodings", lambda graph: None)
    net, y = two_readings()
    assert codes(converters.convert(net.save(tmp_path / "m.onnx", y), "hexagon", tmp_path, backend="qnn")) == [
        "verification_mismatch"
    ]


def test_without_the_extra(monkeypatch, tmp_path, example):
    monkeypatch.setitem(sys.modules, "onnxruntime_qnn", None)
    report = converters.convert(example, "hexagon", tmp_path, backend="qnn")
    assert (codes(report), "pip install" in report.errors[0].hint) == (["missing_extra"], True)


@pytest.mark.parametrize(
    "options", [{"backend": "qnn", "arch": "v66"}, {"soc_model": 43}, {"backend": "qnn", "quantized_io": True}]
)
def test_options_that_do_not_go_together(tmp_path, example, options):
    assert codes(converters.convert(example, "hexagon", tmp_path, **options)) == ["invalid_option"]
