"""A module of any entry points, each with its own inputs and outputs, on the targets that take several."""

import numpy as np
import pytest

from converters.engines.bundle import EntryCall
from converters.importers.graph_source import GraphSource
from converters.ir import Graph, Module, TensorType, constant, ops, parameter
from converters.ir.builder import building
from converters.ir.types import F32, I32
from converters.passes.interface import describe_tensor
from converters.pipeline.conversion import Conversion
from converters.report import Report
from converters.targets import find_target
from converters.targets.bundles import open_bundle
from converters.targets.recorder import Recorder
from tests.support.checks import assert_same
from tests.support.models import floats

MATRIX, TABLE = floats(192, 128) / np.float32(12), floats(4, 192)
SEVERAL = pytest.mark.parametrize("target", ["hexagon", "adreno", "stablehlo"])


def taking(**types):
    return {name: parameter(TensorType(*type)) for name, type in types.items()}


def compiled(module, target, folder):
    on_the_host = {"emulation_seconds": 0} if target == "hexagon" else {}
    options = find_target(target).parse_options({"verify": False, **on_the_host})
    recorder = Recorder(Report(target=target, options=options.model_dump(mode="json")), folder)
    recorder.manifest.inputs = [describe_tensor(*pair) for pair in module.input_types.items()]
    recorder.manifest.outputs = [describe_tensor(*pair) for pair in module.output_types.items()]
    source = GraphSource(Module.of(next(iter(module.entries.values()))))
    conversion = Conversion(source, find_target(target).compiler(options), recorder, None, folder, folder)
    conversion.module = module
    conversion.compile()
    return open_bundle(folder)


def assert_calls_give(bundle, calls, expected):
    results, _ = bundle.run_calls(calls)
    with bundle.session() as session:
        for call, result, wanted in zip(calls, results, expected, strict=True):
            assert_same(result.outputs, wanted)
            assert_same(session(*call), wanted)


@SEVERAL
def test_three_entry_points_share_their_weights(target, tmp_path):
    many, one = taking(x=(F32, (3, 192))), taking(bias=(F32, (128,)), x=(F32, (1, 192)))
    ids = taking(ids=(I32, (5,)))
    with building():
        matrix = constant(MATRIX)
        scores = ops.matmul(many["x"], matrix)
        entries = {
            "classify": Graph(many, {"scores": scores, "best": ops.argmax(scores, axis=1)}),
            "encode": Graph(one, {"code": ops.tanh(ops.matmul(one["x"], matrix) + one["bias"])}),
            "embed": Graph(ids, {"rows": ops.matmul(ops.gather(constant(TABLE), ids["ids"], axis=0), matrix)}),
        }
    bundle = compiled(Module(entries), target, tmp_path)
    x, bias, chosen = floats(3, 192), floats(128), np.int32([3, 0, 1, 1, 2])
    calls = [
        EntryCall("embed", {"ids": chosen}),
        EntryCall("classify", {"x": x}),
        EntryCall("encode", {"x": x[2:], "bias": bias}),
    ]
    expected = [
        {"rows": TABLE[chosen] @ MATRIX},
        {"scores": x @ MATRIX, "best": (x @ MATRIX).argmax(1, keepdims=True).astype(I32)},
        {"code": np.tanh(x[2:] @ MATRIX + bias)},
    ]
    assert_calls_give(bundle, calls + calls[:1], expected + expected[:1])
    assert (tmp_path / "weights.bin").stat().st_size < 1.1 * MATRIX.nbytes


@SEVERAL
def test_each_entry_point_uses_only_its_own_part_of_the_state(target, tmp_path):
    row = F32, (8,)
    plain, first, second = taking(x=row), taking(a=row, x=row), taking(x=row, b=row)
    both = taking(b=row, a=row)
    with building():
        entries = {
            "negate": Graph(plain, {"y": -plain["x"]}),
            "set_a": Graph(first, {"a": first["x"] * 2, "y": first["x"] + 1}),
            "set_b": Graph(second, {"b": second["x"] * 3}),
            "read": Graph(both, {"b": both["b"], "y": both["a"] - both["b"], "a": both["a"]}),
        }
    bundle, x, z = compiled(Module(entries, state=["a", "b"]), target, tmp_path), floats(8), floats(8, seed=1)
    calls = [
        EntryCall("set_a", {"x": x}),
        EntryCall("set_b", {"x": z}),
        EntryCall("negate", {"x": z}),
        EntryCall("read", {}),
    ]
    assert_calls_give(bundle, calls, [{"y": x + 1}, {}, {"y": -z}, {"y": 2 * x - 3 * z}])
