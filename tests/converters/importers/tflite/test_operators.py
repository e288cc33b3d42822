"""Every TFLite operator against LiteRT's reference kernels: integers to the bit."""

import numpy as np
import pytest

import converters
from converters.formats.tflite.loading import operator_name
from converters.importers.formats import open_source
from converters.importers.tflite.node import any_op, quantized_op, real_op
from converters.ir import TensorType
from converters.ir.interpreter import interpret
from tests.converters.importers.tflite.cases import CASES, WITHIN_A_STEP
from tests.support.checks import assert_no_difference, assert_verified
from tests.support.tflite import Tflite

WITH_TESTS_OF_THEIR_OWN = ("DENSIFY", "LOCAL_RESPONSE_NORMALIZATION", "TFLite_Detection_PostProcess")


def built(name, seed, folder):
    net = Tflite(seed)
    return net, net.save(folder / "m.tflite", *CASES[name](net))


def assert_as_litert(name, actual, expected):
    assert list(actual) == list(expected)
    for output, want in expected.items():
        got = actual[output]
        assert (output, got.dtype, got.shape) == (output, want.dtype, want.shape)
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-5, err_msg=output)
        else:
            np.testing.assert_allclose(got.astype(int), want, rtol=0, atol=int(name in WITHIN_A_STEP), err_msg=output)


@pytest.mark.extended
@pytest.mark.parametrize("name", CASES)
def test_the_import_computes_what_litert_does(name, tmp_path):
    for seed in range(5):
        (folder := tmp_path / str(seed)).mkdir()
        net, path = built(name, seed, folder)
        graph, found = open_source(path).import_graph({k: TensorType(x.dtype, x.shape) for k, x in net.inputs.items()})
        assert found == []
        assert_as_litert(name, interpret(graph, net.inputs), net.expected())


@pytest.mark.parametrize("name", ["pools-int8", "pools-uint8", "pools-int16"])
def test_a_fused_activation_clamps_real_values_in_the_form_for_qnn(name, tmp_path):
    net, path = built(name, 0, tmp_path)
    graph, _ = open_source(path).import_with_grids({k: TensorType(x.dtype, x.shape) for k, x in net.inputs.items()})
    for got, want in zip(interpret(graph, net.inputs).values(), net.expected().values(), strict=True):
        np.testing.assert_allclose(got.astype(int), want, rtol=0, atol=1)  # An average rounds its ties differently.


def test_every_importer_has_a_case():
    used = set()
    for add in CASES.values():
        add(net := Tflite())
        used |= {operator_name(net.model, one) for graph in net.model.subgraphs for one in graph.operators}
    assert {*any_op.importers, *real_op.importers, *quantized_op.importers} - used == set(WITH_TESTS_OF_THEIR_OWN)


@pytest.mark.parametrize("target", ["stablehlo", "hexagon", "adreno"])
def test_integer_layers_are_exact_on_the_other_targets(target, tmp_path):
    net, layers = Tflite(7), ("convolutions", "fully_connected", "pools", "arithmetic", "softmax", "reductions")
    path = net.save(tmp_path / "m.tflite", *(x for name in layers for x in CASES[f"{name}-int8"](net)))
    converters.convert(path, target, tmp_path / "out", verify=False)
    assert_as_litert("int8", converters.run(tmp_path / "out", net.inputs), net.expected())


@pytest.mark.parametrize("name", CASES)
def test_the_artifact_computes_what_litert_does(name, target, tmp_path):
    net, path = built(name, 7, tmp_path)
    report = converters.convert(path, target, tmp_path / "out", inputs=net.inputs, diagnose_seconds=0)
    (assert_no_difference if name.startswith("comparisons") else assert_verified)(report)  # Floats are seldom equal.
    assert_as_litert(name, converters.run(tmp_path / "out", net.inputs), net.expected())
