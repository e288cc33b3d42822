"""Each limit is a setting, lets through what is within it, and names itself when it refuses."""

import os

import numpy as np
import onnx
import pytest
from onnx import helper

import converters
from converters.limits import ModelLimits, limited_by
from tests.support.models import Net
from tests.support.servers import lowerdeck


def doubling_functions(path, levels):
    """2 ** levels nodes, in a file of a few kilobytes."""
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("f", 1)]

    def function(level):
        name, domain = (f"f{level - 1}", "f") if level else ("Tanh", "")
        nodes = [helper.make_node(name, [a], [b], domain=domain) for a, b in ("xt", "ty")]
        return helper.make_function("f", f"f{level}", ["x"], ["y"], nodes, opsets)

    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2]) for name in "xy")
    graph = helper.make_graph([helper.make_node(f"f{levels - 1}", ["x"], ["y"], domain="f")], "g", [x], [y])
    onnx.save(helper.make_model(graph, opset_imports=opsets, functions=map(function, range(levels))), path)
    return path


def doubling_calls(path, levels):
    def function(name, op):
        body = f"%t = {op.format('x')} %y = {op.format('t')} return %y : tensor<2xf32>"
        return f"func.func {name}(%x: tensor<2xf32>) -> tensor<2xf32> {{ {body} }}\n"

    ops = ["stablehlo.tanh %{} : tensor<2xf32>"] + [
        f"call @f{n}(%{{}}) : (tensor<2xf32>) -> tensor<2xf32>" for n in range(levels - 1)
    ]
    path.write_text("".join(function(f"private @f{n}" if n < levels - 1 else "@main", op) for n, op in enumerate(ops)))
    return path


def large_constant(path, length):
    net = Net()
    steps = net.Range(*(net.weight(np.float32(n)) for n in (0, length, 1)), name="steps")
    return net.save(path, net.Add(net.input("x", [1]), net.ReduceSum(steps)))


def large_input(path, length):
    net = Net()
    return net.save(path, net.Relu(net.input("x", [length])))


@pytest.mark.parametrize(
    ("limit", "value", "make", "within", "beyond"),
    [
        ("max_nodes", 100, doubling_functions, 5, 6),
        ("max_nodes", 2_000_000, doubling_functions, 5, 60),
        ("max_nodes", 2_000_000, doubling_calls, 5, 40),
        ("max_nesting", 4, doubling_functions, 4, 5),
        ("max_nesting", 4, doubling_calls, 5, 6),  # One of its levels is the entry function.
        ("max_constant_mb", 1, large_constant, 1 << 18, 1 << 19),
        ("max_constant_mb", 16384, large_constant, 8, 1 << 40),
        ("max_input_mb", 1, large_input, 1 << 18, (1 << 18) + 1),
    ],
)
@pytest.mark.timeout(30)
def test_limits(tmp_path, limit, value, make, within, beyond):
    with limited_by(ModelLimits(**{limit: value})):
        good, bad = (
            converters.convert(make(tmp_path / "m", n), "tosa", tmp_path / "o", verify=False) for n in (within, beyond)
        )
    assert good.errors == []
    assert [f"LOWERDECK_{limit.upper()}" in found.hint for found in bad.errors] == [True], bad.errors


def test_the_settings_reach_the_jobs_process(example, tmp_path):
    done = lowerdeck(
        "convert", example, "--target", "tosa", "--out", tmp_path, env=os.environ | {"LOWERDECK_MAX_NODES": "2"}
    )
    assert (done.returncode, "size_limit" in done.stderr) == (1, True)
