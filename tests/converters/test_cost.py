"""The report's `cost`."""

import numpy as np
import pytest

import converters
from converters.ir import Origin, Role
from converters.targets.cost import Work, cost_by_node
from tests.support.decoders import decoder
from tests.support.marks import extended
from tests.support.models import Net, floats


def by_node(cost):
    return [(node.node, node.op, node.value) for node in cost.nodes]


def two_layers(path, rows=4):
    net = Net()
    hidden = net.MatMul(net.Neg(net.input("x", [rows, 8]), name="before"), floats(8, 16), name="small")
    return net.save(path, net.Relu(net.MatMul(net.Relu(hidden), floats(16, 64), name="large")))


def test_shared_work_goes_to_the_first_computing_node():
    rounding, conv, relu = Origin("q", "Quantize", Role.QUANTIZE), Origin("a", "Conv"), Origin("b", "Relu")
    pieces = [Work([relu], 5), Work([rounding, conv, relu], 4, 70, 10), Work([conv], 3, 50, 20), Work([], 100)]
    cost = cost_by_node("cycles", "a tool", pieces)
    assert (cost.value, by_node(cost)) == (112, [("a", "Conv", 7), ("b", "Relu", 5)])
    assert [(node.sram_bytes, node.flash_bytes) for node in cost.nodes] == [(70, 30), (None, None)]


@pytest.mark.parametrize("target", ["tosa", "stablehlo", "hexagon"])
def test_without_a_tool_it_is_the_multiply_adds(tmp_path, target):
    cost = converters.convert(two_layers(tmp_path / "m.onnx"), target, tmp_path / "out", verify=False).cost
    assert (cost.unit, cost.value, "own count" in cost.source) == ("multiply-adds", 4 * 8 * 16 + 4 * 16 * 64, True)
    assert by_node(cost) == [("large", "MatMul", 4 * 16 * 64), ("small", "MatMul", 4 * 8 * 16)]


def test_hexagon_counts_packets(tmp_path):
    report = converters.convert(two_layers(tmp_path / "m.onnx"), "hexagon", tmp_path / "out")
    cost = report.cost
    assert (cost.unit, cost.source, cost.nodes[0].node) == ("packets", "qemu-hexagon", "large")
    assert cost.value == sum(step.packets for step in report.kernels) == sum(node.value for node in cost.nodes)


def test_adreno_credits_a_fused_launch_to_its_product(tmp_path):
    report = converters.convert(two_layers(tmp_path / "m.onnx"), "adreno", tmp_path / "out", verify=False)
    assert (report.cost.unit, report.cost.value) == ("launches", report.device_use.launches)
    assert {node.node for node in report.cost.nodes} - {"before"} == {"small", "large"}


@pytest.mark.parametrize("target", ["stablehlo", "adreno"])
def test_only_the_dearer_branch_counts(tmp_path, target):
    net = Net()
    x, (then,), (otherwise,) = net.input("x", [4, 8]), net.body(), net.body()
    once = then.graph(then.MatMul(x, floats(8, 8)))
    twice = otherwise.graph(otherwise.MatMul(otherwise.MatMul(x, floats(8, 16)), floats(16, 8)))
    model = net.save(tmp_path / "m.onnx", net.If(net.input("flag", [], np.bool_), then_branch=once, else_branch=twice))
    report = converters.convert(model, target, tmp_path / "out", verify=False)
    assert report.cost.value == (report.device_use.launches - 1 if target == "adreno" else 2 * 4 * 8 * 16)


@pytest.mark.parametrize("target", ["adreno", extended("hexagon"), extended("stablehlo")])
def test_a_language_model_costs_one_decoded_token(tmp_path, target):
    model, options = decoder(tmp_path, layers=1), {"llm": True, "prefill_chunk": 2, "verify": target == "hexagon"}
    report = converters.convert(model, target, tmp_path / "out", **options)
    assert "one decoded token" in report.cost.source and report.cost.nodes
    if decode := report.language.entries.get("decode"):
        assert report.cost.value == (decode.packets or decode.steps)
