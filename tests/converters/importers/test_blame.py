"""Only an explicit refusal blames the model, and a malformed node is never our internal error."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import converters
from converters.importers.onnx.registry import onnx_op
from converters.importers.registry import Importer
from converters.importers.stablehlo.ops import stablehlo_op
from converters.importers.tosa.ops import tosa_op
from tests.conformance.cases import all_cases
from tests.support.checks import codes
from tests.support.mlir import Tosa, convert_source, exported
from tests.support.models import Net, floats


def onnx_tanh():
    net = Net()
    return net.model(net.Tanh(net.input("x", [3]))).SerializeToString()


def stablehlo_tanh():
    import jax

    return exported(jax.numpy.tanh, floats(3)).mlir_module()


def tosa_tanh():
    m = Tosa()
    return m.text(m.tanh(m.feed(floats(3))))


@pytest.mark.parametrize("slip", [AttributeError, KeyError, TypeError, IndexError, ValueError])
@pytest.mark.parametrize(
    ("registry", "name", "source"),
    [(onnx_op, "Tanh", onnx_tanh), (stablehlo_op, "stablehlo.tanh", stablehlo_tanh), (tosa_op, "tosa.tanh", tosa_tanh)],
    ids=["onnx", "stablehlo", "tosa"],
)
def test_a_slip_in_an_importer_is_our_fault(monkeypatch, registry, name, source, slip):
    def faulty(x):
        raise slip("oops")

    monkeypatch.setitem(registry.importers, name, [Importer(faulty)])
    (found,) = convert_source(source(), "tosa")[0].errors
    assert (found.code, found.op, "a bug in the converter" in found.hint) == ("internal_error", name, True)


SMALL_NUMBERS = st.integers(-3, 5)


def damage(model, data):
    """Changes one attribute, one stored operand, or one input's shape."""
    graph = model.graph
    numeric = [x for x in graph.node[-1].attribute if x.type in (x.INT, x.INTS)]
    stored = [x for x in graph.initializer if x.data_type == x.INT64]
    part = data.draw(st.sampled_from([*numeric, *stored, *graph.input] or [None]))
    if isinstance(part, onnx.AttributeProto) and part.type == part.INT:
        part.i = data.draw(SMALL_NUMBERS)
    elif isinstance(part, onnx.AttributeProto):
        part.ints[:] = data.draw(st.lists(SMALL_NUMBERS, max_size=4))
    elif isinstance(part, onnx.TensorProto):
        values = np.array(data.draw(st.lists(SMALL_NUMBERS, max_size=4)), np.int64)
        part.CopyFrom(onnx.numpy_helper.from_array(values, part.name))
    elif part is not None:
        shape = data.draw(st.lists(st.integers(1, 4), max_size=4))
        part.CopyFrom(onnx.helper.make_tensor_value_info(part.name, part.type.tensor_type.elem_type, shape))


@pytest.mark.extended
@settings(max_examples=400)
@given(st.data())
def test_a_damaged_onnx_node_is_converted_or_refused(tmp_path_factory, data):
    case = all_cases()[data.draw(st.integers(0, len(all_cases()) - 1))]
    (model := onnx.ModelProto()).CopyFrom(case.model)
    damage(model, data)
    onnx.save(model, path := tmp_path_factory.getbasetemp() / "damaged.onnx")
    report = converters.convert(path, "stablehlo", path.with_suffix(""), verify=False, diagnose_seconds=0)
    assert "internal_error" not in codes(report), (case.name, report.errors)
