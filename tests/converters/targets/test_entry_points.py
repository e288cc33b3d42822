"""A module of any entry points, each with its own inputs and outputs, on the targets that take several."""

import os
import subprocess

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
from tests.support.opencl import STRICT

MATRIX, TABLE = floats(192, 128) / np.float32(12), floats(4, 192)
SEVERAL = pytest.mark.parametrize("target", ["hexagon", "adreno", "stablehlo"])


def taking(**types):
    return {name: parameter(TensorType(*type)) for name, type in types.items()}


def compiled(module, target, folder, **options):
    options = find_target(target).parse_options({"verify": False, **options})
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


def streaming_module():
    """A window that shifts, two tensors that swap, a counter that is also returned, and a large write-only input."""
    row, window = (F32, (32,)), (F32, (96,))
    load, clear = taking(big=(F32, (64, 32))), taking()
    step = taking(x=row, window=window, a=row, b=row, count=(I32, (1,)), memory=row)
    with building():
        joined = ops.concat(step["window"], step["x"], axis=0)
        stepped = {
            "window": joined[32:],
            "a": step["b"],
            "b": step["a"] + step["window"][64:],
            "count": step["count"] + 1,
            "y": joined[:32] + step["memory"] - step["a"],
            "before": step["count"],
        }
        entries = {
            "load": Graph(load, {"memory": ops.sum_(load["big"], [0]).reshape((32,))}),
            "clear": Graph(clear, {"count": constant([0], I32)}),
            "step": Graph(step, stepped),
        }
    return Module(entries, state=["window", "a", "b", "count", "memory"])


@pytest.mark.parametrize(
    ("target", "options"), [("hexagon", {}), ("hexagon", {"emulation_seconds": 0}), ("adreno", {}), ("stablehlo", {})]
)
def test_state_starts_as_zeros_and_no_update_overtakes_a_read(target, options, tmp_path):
    steps = [EntryCall("step", {"x": floats(32, seed=seed)}) for seed in range(8)]
    calls = [*steps[:2], EntryCall("load", {"big": floats(64, 32)}), *steps[2:6], EntryCall("clear", {}), *steps[6:]]
    (window, (a, b, memory), count), expected = (np.zeros(96, F32), np.zeros((3, 32), F32), 0), []
    for entry, given in calls:
        expected.append({"y": window[:32] + memory - a, "before": np.int32([count])} if entry == "step" else {})
        if entry == "step":
            window, a, b = np.append(window[32:], given["x"]), b, a + window[64:]
        memory = given["big"].sum(0) if entry == "load" else memory
        count = 0 if entry == "clear" else count + (entry == "step")
    assert_calls_give(compiled(streaming_module(), target, tmp_path, **options), calls, expected)


STREAM = """
#include HEADER
int main(void) {
    const API(config) config = {.folder = "."};
    RECORD *self;
    static float big[64 * 32] = {5}, x[32], y[32];
    int32_t before;
    const unsigned char load = MODEL_ENTRY_LOAD, step = MODEL_ENTRY_STEP, none = MODEL_ENTRIES;
    const void *stepping[] = {0, x, &step};
    if (API(create)(&config, &self, 0)) return 1;
    if (API(run)(self, (const void *[]){big, 0, &load}, 0, 0)) return 2;
    if (!API(run)(self, (const void *[]){0, x, &load}, 0, 0)) return 3;
    if (!API(run)(self, (const void *[]){big, x, &none}, (void *[]){y, &before}, 0)) return 4;
    if (!API(run)(self, stepping, (void *[]){y, 0}, 0)) return 5;
    for (int i = 0; i < 2; ++i)
        if (API(run)(self, stepping, (void *[]){y, &before}, 0) || before != i || y[0] != 5) return 6;
    API(reset_state)(self);
    if (API(run)(self, stepping, (void *[]){y, &before}, 0) || before || y[0]) return 7;
    API(destroy)(self);
}
"""


@pytest.mark.parametrize("target", ["hexagon", "adreno"])
def test_an_app_passes_only_what_an_entry_point_uses_and_resets_the_state(target, fastrpc, tmp_path):
    compiled(streaming_module(), target, tmp_path)
    (tmp_path / "main.c").write_text(STREAM)
    stem, record = ("host", "model_host") if target == "hexagon" else ("model", "model")
    names = [f'-DHEADER="{stem}.h"', f"-DRECORD={record}", f"-DAPI(x)={record}_##x"]
    subprocess.run(["gcc", *STRICT, *names, "main.c", f"{stem}.c", "-lm", "-o", "main"], cwd=tmp_path, check=True)
    assert subprocess.run(["./main"], cwd=tmp_path, env=os.environ | fastrpc).returncode == 0


@SEVERAL
def test_equal_weights_are_stored_once_and_a_model_may_have_no_inputs(target, tmp_path):
    now = taking(total=(F32, (1, 192)))
    with building():
        first, second = (ops.matmul(now["total"] + n, constant(MATRIX.copy())) for n in (1, 2))
        counting = Graph(now, {"y": first, "total": now["total"] + 1})
    entries = {"main": counting, "peek": Graph(now, {"y": second[:, :64]})}
    row = MATRIX.sum(0, keepdims=True)
    calls, expected = [EntryCall("main", {})] * 2, [{"y": row}, {"y": 2 * row}]
    (alone := tmp_path / "alone").mkdir()
    assert_calls_give(compiled(Module({"main": counting}, ["total"]), target, alone), calls, expected)
    bundle = compiled(Module(entries, ["total"]), target, tmp_path)
    assert_calls_give(bundle, [*calls, EntryCall("peek", {})], [*expected, {"y": 4 * row[:, :64]}])
    assert (tmp_path / "weights.bin").stat().st_size < 1.1 * MATRIX.nbytes
