"""Over its time budget, the emulator still runs a part of every step's delivered code."""

import numpy as np
import pytest

import converters
from converters.engines.hexagon import toolchain
from converters.pipeline.recheck import recheck
from tests.support.checks import assert_verified, codes
from tests.support.models import Net, integers
from tests.support.quantized import grid, real


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Vector code, and one node that stays scalar."""
    net, own = Net(), grid(0.05, 3)
    filters = net.DequantizeLinear(integers("int8", 64, 32, 3, 3), *grid(0.0005, 0))
    y = net.Conv(real(net, integers("int8", 1, 32, 64, 64), 0.05, 3), filters, pads=[1] * 4, name="conv")
    y = net.MaxPool(net.DequantizeLinear(net.QuantizeLinear(y, *own), *own), kernel_shape=[2, 2], name="pool")
    counts = net.feed(integers("int64", 60_000) >> 40)
    path = tmp_path_factory.mktemp("spot") / "m.onnx"
    return net.save(path, net.QuantizeLinear(y, *own), net.Mul(counts, counts, name="wide"))


def test_packets_are_estimated_and_scalar_nodes_are_named(tmp_path, model):
    counted = converters.convert(model, "hexagon", tmp_path / "whole")
    assert_verified(report := converters.convert(model, "hexagon", tmp_path / "parts", emulation_seconds=0))
    assert "with a part of each step of the v68 library" in report.verification.engine
    assert [(found.code, found.node) for found in report.diagnostics] == [("scalar_node", "wide")]
    assert any(x.packets_are_estimated for x in report.kernels) and not any(
        x.packets_are_estimated for x in counted.kernels
    )
    np.testing.assert_allclose(*([x.packets for x in one.kernels] for one in (report, counted)), rtol=0.35)


def test_a_fault_in_the_vector_code_alone_fails_the_job(tmp_path, model):
    converters.convert(model, "hexagon", out := tmp_path / "out", emulation_seconds=0, verify=False)
    (out / "model.c").write_text((out / "model.c").read_text().replace("vmaxb", "vminb"))
    toolchain.build_for_hexagon(out, out, "v68")
    report = recheck(model, out, tmp_path / "check", None)
    assert codes(report) == ["artifact_rejected"] and '"pool") gives different results' in report.errors[0].message
