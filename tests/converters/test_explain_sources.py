"""Cuts, errors by layer, the first wrong node and reproducers, for the sources other than ONNX."""

import numpy as np
import pytest

import converters
from converters.importers.registry import Importer
from converters.importers.stablehlo.ops.table import stablehlo_op
from converters.importers.tflite.node import real_op
from converters.importers.tosa.ops import tosa_op
from converters.ir import ops
from tests.converters.importers.tflite.networks import classifier
from tests.support.checks import assert_same, assert_verified, codes
from tests.support.faults import with_faulty_pass
from tests.support.mlir import exported
from tests.support.models import Net, floats
from tests.support.tflite import Tflite

X = floats(4, 8)
TEXT = """func.func @main(%a: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %size = DIALECT.abs %a : TYPE
  %1 = DIALECT.tanh %size : TYPE
  %2 = DIALECT.floor %1 : TYPE
  return %2 : tensor<4x8xf32>
}"""
TYPES = {"tosa": "(tensor<4x8xf32>) -> tensor<4x8xf32>", "stablehlo": "tensor<4x8xf32>"}


@pytest.fixture(scope="module", params=["tflite", "stablehlo", "tosa"])
def model(request, tmp_path_factory):
    """exp(tanh(−x)) + x, whose nodes are `first`, `culprit`, `later` and `join`."""
    folder = tmp_path_factory.mktemp("source")
    if request.param == "tflite":
        net = Tflite()
        x = net.input("x", [4, 8])
        y = net.op("EXP", net.op("TANH", net.op("NEG", x, name="first"), name="culprit"), name="later")
        return net.save(folder / "m.tflite", net.op("ADD", y, x, name="join"))
    net = Net()
    x = net.input("x", [4, 8])
    y = net.Add(net.Exp(net.Tanh(net.Neg(x, name="first"), name="culprit"), name="later"), x, name="join")
    converters.convert(net.save(folder / "m.onnx", y), request.param, folder, verify=False)
    return folder / f"model.{request.param}.mlir"


def wrong_tanh(op, new):
    return ops.sigmoid(new[op.operands[0]]) if op.prim is ops.tanh else None


def repeated(report, out):
    options = report.repro.options | {"diagnose_seconds": 0, "inputs": out / "repro.npz"}
    return converters.convert(out / report.repro.model, report.target, out / "again", **options)


def test_a_cut(model, tmp_path):
    assert_verified(converters.convert(model, "tosa", tmp_path, cut_inputs=["first"], cut_outputs=["later", "culprit"]))
    assert_same(converters.run(tmp_path, {"first": X}), {"later": np.exp(np.tanh(X)), "culprit": np.tanh(X)})
    (found,) = converters.convert(model, "tosa", tmp_path, cut_outputs=["culprot"]).errors
    assert 'Did you mean "culprit"' in found.hint


def test_a_fault_in_a_pass(model, monkeypatch, tmp_path):
    with_faulty_pass(monkeypatch, wrong_tanh)
    report = converters.convert(model, "tosa", tmp_path, per_layer=True)
    wrong = report.first_wrong
    assert (wrong.node, wrong.pass_name, wrong.is_first) == ("culprit", "fault", True)
    assert [layer.node for layer in report.layers if layer.error_ratio > 1] == ["culprit", "later", "join"]
    assert (report.repro.model, report.repro.nodes) == (f"repro{model.suffix}", ["culprit"])
    assert codes(repeated(report, tmp_path)) == ["verification_mismatch"]
    monkeypatch.undo()
    assert_verified(repeated(report, tmp_path))


def test_a_fault_in_an_importer(model, monkeypatch, tmp_path):
    for table, name in ((real_op, "TANH"), (stablehlo_op, "stablehlo.tanh"), (tosa_op, "tosa.tanh")):
        assert name in table.importers
        monkeypatch.setitem(table.importers, name, [Importer(lambda x: ops.sigmoid(x))])
    report = converters.convert(model, "tosa", tmp_path)
    assert (report.first_wrong.node, report.first_wrong.stage) == ("culprit", "import")
    assert codes(repeated(report, tmp_path)) == ["verification_mismatch"]


@pytest.mark.parametrize("dialect", TYPES)
def test_without_locations_a_tensor_is_called_as_in_the_text(dialect, tmp_path):
    (path := tmp_path / "m.mlir").write_text(TEXT.replace("DIALECT", dialect).replace("TYPE", TYPES[dialect]))
    assert_verified(converters.convert(path, "tosa", tmp_path, cut_inputs=["%size"], cut_outputs=["%1"]))
    assert_same(converters.run(tmp_path, {"%size": X}), {"%1": np.tanh(X)})


def test_a_refusal_in_jaxs_export(tmp_path):
    import jax.numpy as jnp

    def spectrum(x):
        return jnp.tanh(jnp.fft.rfft(jnp.exp(x)).real)

    (path := tmp_path / "m.jax").write_bytes(exported(spectrum, X).serialize())
    report = converters.convert(path, "tosa", tmp_path)
    assert "stablehlo.exponential" not in (tmp_path / report.repro.model).read_text()
    assert repeated(report, tmp_path).errors[0].op == report.errors[0].op == "stablehlo.fft"


def test_a_fault_in_one_layer_of_an_integer_network(monkeypatch, tmp_path):
    def one_channel_off(op, new):
        if op.prim is not ops.conv or op.attrs["groups"] == 1:
            return None
        x, weights, bias = (new[operand] for operand in op.operands)
        return op.with_operands(x, weights, bias + ops.iota(bias.shape, 0, bias.dtype) * 100)

    with_faulty_pass(monkeypatch, one_channel_off)
    report = converters.convert(classifier(tmp_path / "m.tflite")[1], "tosa", tmp_path, per_layer=True)
    assert (report.first_wrong.node, report.repro.nodes) == ("spatial", ["spatial"])
    assert [layer.max_abs_error > 0 for layer in report.layers[:2]] == [False, True]
    assert codes(repeated(report, tmp_path)) == ["verification_mismatch"]
