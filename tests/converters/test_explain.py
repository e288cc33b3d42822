"""Faults are put into passes and kernels, and the report must point at them."""

import json

import numpy as np
import onnx
import pytest

import converters
from converters.engines.bundle import Bundle
from converters.engines.isolation import EngineUnavailable
from converters.formats.npz import load_arrays
from converters.importers.onnx.registry import onnx_op
from converters.importers.registry import Importer
from converters.ir import ops
from converters.loops.elements import ELEMENT_RULES
from converters.targets.stablehlo import emitter as stablehlo_emitter
from converters.targets.tosa import emitter as tosa_emitter
from tests.support.checks import assert_verified, codes
from tests.support.faults import with_faulty_pass
from tests.support.models import Net, floats
from tests.support.quantized import quantized_copy


@pytest.fixture(scope="module")
def branching(models):
    net = Net()
    stem = net.Relu(net.MatMul(net.input("x", [4, 8]), floats(8, 8), name="stem"), name="relu")
    left = net.MatMul(net.Tanh(stem, name="culprit"), floats(8, 8, seed=1), name="left")
    joined = net.Add(left, net.Sigmoid(stem, name="right"), name="join")
    return net.save(models / "branching.onnx", net.Reshape(joined, net.Shape(stem, name="size"), name="view"))


def wrong_tanh(op, new):
    return ops.sigmoid(new[op.operands[0]]) if op.prim is ops.tanh else None


def assert_found(report, out, node, stage, nodes=None):
    wrong = report.first_wrong
    assert (wrong.node, wrong.stage, wrong.is_first) == (node, stage, True), report.diagnostics
    assert (report.errors[0].node, f'stage "{stage}"' in report.errors[0].message) == (node, True)
    assert (
        [x.name for x in onnx.load(out / "repro.onnx").graph.node]
        == report.repro.nodes
        == (nodes or report.repro.nodes)
    )


def repeated(report, out, **options):
    options |= report.repro.options | {"diagnose_seconds": 0, "inputs": out / "repro.npz"}
    return converters.convert(out / "repro.onnx", report.target, out / "again", **options)


def test_a_fault_in_a_kernel(target, branching, monkeypatch, tmp_path):
    if target == "stablehlo":
        monkeypatch.setitem(stablehlo_emitter.ELEMENTWISE_NAMES, ops.tanh, "logistic")
    elif target == "tosa":
        monkeypatch.setitem(
            tosa_emitter.EMITTERS,
            ops.tanh,
            lambda out, op: tosa_emitter.EMITTERS[ops.sigmoid](out, ops.sigmoid(*op.operands)),
        )
    else:
        monkeypatch.setitem(ELEMENT_RULES, ops.tanh, lambda reader, op, position: reader.read(op.operands[0], position))
    report = converters.convert(branching, target, tmp_path)
    assert_found(report, tmp_path, "culprit", "emit" if target in ("tosa", "stablehlo") else "loops", ["culprit"])


def test_a_part_that_was_not_verified_clears_nothing(branching, monkeypatch, tmp_path):
    with_faulty_pass(monkeypatch, wrong_tanh)
    run = Bundle.run_calls

    def not_for_the_culprit(self, inputs, **purpose):
        if self.manifest.outputs[0].name == "culprit_0":
            raise EngineUnavailable("It is away.", "Wait.")
        return run(self, inputs, **purpose)

    monkeypatch.setattr(Bundle, "run_calls", not_for_the_culprit)
    wrong = converters.convert(branching, "tosa", tmp_path).first_wrong
    assert (wrong.node, wrong.is_first) == ("left", False)


def test_a_fault_in_a_pass_and_its_reproducer(branching, monkeypatch, tmp_path):
    with_faulty_pass(monkeypatch, wrong_tanh)
    report = converters.convert(branching, "tosa", tmp_path, per_layer=True)
    assert_found(report, tmp_path, "culprit", "simplify", ["culprit"])
    assert report.first_wrong.pass_name == "fault" and 'pass "fault"' in report.errors[0].message
    assert [layer.node for layer in report.layers if layer.error_ratio > 1] == ["culprit", "left", "join", "view"]
    assert codes(repeated(report, tmp_path)) == ["verification_mismatch"]
    monkeypatch.undo()
    assert_verified(repeated(report, tmp_path))


def test_a_fault_in_an_importer(branching, monkeypatch, tmp_path):
    monkeypatch.setitem(onnx_op.importers, "Sigmoid", [Importer(lambda x: ops.tanh(x))])
    assert_found(converters.convert(branching, "tosa", tmp_path), tmp_path, "right", "import", ["right"])


def test_a_fault_in_a_fusion_keeps_the_nodes_that_it_needs(branching, monkeypatch, tmp_path):
    with_faulty_pass(
        monkeypatch, lambda op, new: wrong_tanh(op, new) if op.operands and op.operands[0].prim is ops.clamp else None
    )
    assert_found(converters.convert(branching, "tosa", tmp_path), tmp_path, "culprit", "simplify", ["relu", "culprit"])


def test_a_fault_in_one_layer_of_a_quantized_model(example, monkeypatch, tmp_path):
    model = quantized_copy(example, (1, 3, 16, 16), "qdq-int8")
    with_faulty_pass(
        monkeypatch, lambda op, new: -op.with_operands(*(new[x] for x in op.operands)) if op.prim is ops.conv else None
    )
    report = converters.convert(model, "tosa", tmp_path)
    first = next(node.name for node in onnx.load(model).graph.node if node.op_type == "Conv")
    assert_found(report, tmp_path, first, "simplify")
    assert len(report.repro.nodes) < 10 and codes(repeated(report, tmp_path)) == ["verification_mismatch"]


def test_a_fault_with_an_mlir_source(branching, monkeypatch, tmp_path):
    converters.convert(branching, "stablehlo", tmp_path / "source", verify=False)
    with_faulty_pass(monkeypatch, wrong_tanh)
    wrong = converters.convert(tmp_path / "source/model.stablehlo.mlir", "tosa", tmp_path / "out").first_wrong
    assert (wrong.node, wrong.op, wrong.stage) == ("culprit", "stablehlo.tanh", "simplify")


def test_without_time_it_claims_no_first_node(branching, monkeypatch, tmp_path):
    with_faulty_pass(monkeypatch, wrong_tanh)
    report = converters.convert(branching, "tosa", tmp_path, diagnose_seconds=1e-9)
    assert (report.first_wrong.node, report.first_wrong.is_first, report.repro) == ("view", False, None)


def test_a_refusal_comes_with_one_node_for_each_cause(tmp_path):
    net = Net()
    x = net.MatMul(net.input("x", ["n", 64]), floats(64, 64))
    found = [net.Multinomial(net.Add(x, np.float32(n)), name=f"find{n}") for n in range(30)]
    resized = net.Reshape(net.Relu(x), net.Abs(net.input("shape", [2], np.int64)), name="resize")
    report = converters.convert(net.save(tmp_path / "m.onnx", *found, resized), "tosa", tmp_path, dims={"n": 3})
    assert (len(report.errors), report.repro.nodes) == (31, ["find0", "resize"])
    assert sorted(x.shape for x in load_arrays(tmp_path / "repro.npz").values()) == [(2,), (3, 64), (3, 64)]
    assert repeated(report, tmp_path).errors == [report.errors[0], report.errors[-1]]
    routes = [node["route"] for node in json.loads((tmp_path / "nodes.json").read_text())["nodes"]]
    assert routes.count("refused") == 31


def test_per_layer_shows_what_half_precision_costs(branching, tmp_path):
    single, half = (
        converters.convert(branching, "adreno", tmp_path, per_layer=True, precision=x) for x in ("fp32", "fp16")
    )
    assert_verified(half)
    assert (
        [x.node for x in half.layers]
        == [x.node for x in single.layers]
        == ["stem", "relu", "culprit", "left", "right", "join", "view"]
    )
    assert all(x.snr_db is None or x.snr_db > 110 for x in single.layers) and all(
        45 < x.snr_db < 90 for x in half.layers
    )


def test_per_layer_on_a_quantized_model_is_in_steps(example, tmp_path):
    report = converters.convert(quantized_copy(example, (1, 3, 16, 16), "qdq-int8"), "tosa", tmp_path, per_layer=True)
    assert_verified(report)
    assert "Conv" in {layer.op for layer in report.layers} and all(layer.max_abs_error <= 2 for layer in report.layers)


def test_from_node_to_code(branching, target, tmp_path):
    report = converters.convert(branching, target, tmp_path)
    listed = json.loads((tmp_path / "nodes.json").read_text())["nodes"]
    nodes = {node["name"]: node for node in listed}
    assert [listed[n]["name"] for n in nodes["join"]["reads"]] == ["left", "right"]
    assert (nodes["left"]["multiply_adds"], nodes["left"]["bytes"]) == (4 * 8 * 8, 4 * (4 * 8 + 8 * 8))
    assert (nodes["size"]["route"], nodes["size"]["became"]) == ("folded", {})
    if target in ("tosa", "stablehlo"):
        assert nodes["culprit"]["became"] == {f"{target}.tanh": 1}
        assert f'"{target}.tanh"' in next(
            x for x in (tmp_path / f"model.{target}.mlir").read_text().splitlines() if 'loc("culprit")' in x
        )
    else:
        code = (tmp_path / ("model.c" if target == "hexagon" else "kernels.cl")).read_text()
        assert all(f"{name.split()[0]}(" in code for name in nodes["culprit"]["became"]) and nodes["culprit"]["became"]
        key = "packets" if target == "hexagon" else "launches"
        total = report.device_use.launches if report.device_use else sum(kernel.packets for kernel in report.kernels)
        assert sum(node[key] or 0 for node in listed) == total
