"""The ONNX that `quantize` writes computes the outputs of onnx's operator tests, and can be read again."""

import re

import numpy as np
import onnx
import pytest

from converters.diagnostics import ConversionError
from converters.importers.formats import open_source
from converters.ir import TensorType, ops
from converters.ir.interpreter import interpret
from converters.quantizer.float_model import legal_form
from converters.targets.onnx.writer import write_model
from converters.verify.comparison import compare, default_tolerance
from tests.conformance.cases import all_cases
from tests.support.checks import onnx_runtime
from tests.support.marks import extended


def outcome(case, path):
    onnx.save(case.model, path)
    types = {name: TensorType(x.dtype, x.shape) for name, x in case.inputs.items()}
    graph, found = open_source(path).import_graph(types)
    is_empty = any(x.size == 0 for x in (*case.inputs.values(), *case.outputs.values()))
    if graph is None or any(one.severity == "error" for one in found) or ops.is_quantized(graph) or is_empty:
        return "not for quantizing"
    try:
        written = write_model(legal_form(graph))
    except ConversionError:
        return "refused"
    onnx.checker.check_model(written)
    onnx.save(written, path)
    again, _ = open_source(path).import_graph(types)
    tolerance = default_tolerance([np.dtype("float32"), *(x.dtype for x in (*graph.all_ops, *case.outputs.values()))])
    for results in (onnx_runtime(written, case.inputs), interpret(again, case.inputs)):
        for name, expected in case.outputs.items():
            if results[name].dtype != expected.dtype or not compare(name, results[name], expected, tolerance).passed:
                return "wrong"
    return "passed"


@pytest.mark.parametrize("step", [5, extended(1)], ids=["every fifth", "all"])
def test_operator_tests_survive_being_written(tmp_path, step):
    def caught(case):
        try:
            return outcome(case, tmp_path / f"{case.name}.onnx")
        except Exception as failure:
            return f"{type(failure).__name__}: {failure}"

    outcomes = {case.name: caught(case) for case in list(all_cases())[::step]}
    others = [f"{name}: {x}" for name, x in outcomes.items() if x not in ("passed", "not for quantizing")]
    assert [x for x in others if not re.fullmatch(r"test_bitcast_.*float.*: refused", x)] == []  # It is too new.
    assert sum(x == "passed" for x in outcomes.values()) > 950 / step
