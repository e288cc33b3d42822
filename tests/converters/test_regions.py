"""Only the branch that is taken runs, and a loop's body only while its condition holds, on every target."""

import numpy as np
import pytest

import converters
from converters.targets.tosa.legality import MAX_NESTING
from tests.support.checks import assert_like_runtime, assert_same, assert_verified, codes, onnx_runtime
from tests.support.marks import quick_on
from tests.support.mlir import assert_like_jax, ops_in
from tests.support.models import Net, floats
from tests.support.quantized import every, grid

F32, I32, NUMBER, FLAG = np.float32, np.int32, (np.int64, []), (bool, [])


def either(net, condition, then, otherwise, outputs=1):
    """An If whose branches the two functions build."""
    graphs = []
    for build in (then, otherwise):
        (branch,) = net.body()
        results = build(branch)
        graphs.append(branch.graph(*([results] if isinstance(results, str) else results)))
    return net.If(condition, then_branch=graphs[0], else_branch=graphs[1], outputs=outputs)


def assert_each_run_like_runtime(net, outputs, target, folder, runs, **options):
    """One artifact, on each set of inputs."""
    model = net.save(folder / "m.onnx", *outputs)
    assert_verified(report := converters.convert(model, target, folder / "out", inputs=runs[0], **options))
    for feeds in runs:
        assert_same(converters.run(folder / "out", feeds), onnx_runtime(model, feeds))
    return report


def guarded_division():
    net = Net()
    x, divisor = net.input("x", [3], I32), net.input("divisor", [], I32)
    y = either(net, net.Equal(divisor, I32(0)), lambda b: b.Neg(x), lambda b: b.Div(x, divisor))
    return net, y, [{"x": np.array([7, -9, 40], I32), "divisor": np.array(n, I32)} for n in (0, 4)]


def test_a_guarded_division_never_divides_by_zero(target, tmp_path):
    net, y, runs = guarded_division()
    assert_each_run_like_runtime(net, [y], target, tmp_path, runs)


def test_a_loop_that_never_runs_does_not_divide(target, tmp_path):
    net = Net()
    x, divisor = net.input("x", [3], I32), net.input("divisor", [], I32)
    body, _, flag, state = net.body(NUMBER, FLAG, (I32, [3]))
    following = body.Add(state, body.Div(x, divisor))  # The quotient is the same in each iteration.
    y = net.Loop(net.Cast(divisor, to=7), "", x, body=body.graph(flag, following))
    runs = [{"x": np.array([7, -9, 40], I32), "divisor": np.array(n, I32)} for n in (0, 3)]
    assert_each_run_like_runtime(net, [y], target, tmp_path, runs)


def test_loops_and_conditionals_inside_each_other(target, tmp_path):
    net = Net()
    x, count = net.input("x", [4]), net.input("count", [], np.int64)

    def counted(outer):
        body, number, flag, state = outer.body(NUMBER, FLAG, (F32, [4]))
        is_even = body.Equal(body.Mod(number, np.array(2)), np.array(0))
        following = either(body, is_even, lambda b: b.Tanh(b.Add(state, x)), lambda b: b.Mul(state, F32(3)))
        return [outer.Loop(count, "", x, body=body.graph(flag, following)), outer.Abs(x)]

    y = either(net, net.Greater(count, np.array(0)), counted, lambda b: [b.Neg(x), b.Exp(x)], outputs=2)
    assert_each_run_like_runtime(net, y, target, tmp_path, [{"x": floats(4), "count": np.array(n)} for n in (5, 0, 2)])


def test_a_model_pays_only_for_the_branch_that_it_takes():
    def packets(takes_the_product):
        net = Net()
        x = net.feed(floats(32, 64))
        y = either(
            net, net.feed(np.array(takes_the_product)), lambda b: b.MatMul(x, floats(64, 64)), lambda b: b.Neg(x)
        )
        report = assert_like_runtime(net, y, "hexagon", tolerance=1e-4)
        return sum(kernel.packets or 0 for kernel in report.kernels)

    assert packets(False) < packets(True) / 10


def test_what_nothing_reads_is_not_computed():
    net = Net()
    x = net.feed(floats(3))
    _, wanted = either(net, net.feed(np.array(True)), lambda b: [b.Sin(x), b.Neg(x)], lambda b: [b.Sin(x), b.Abs(x)], 2)
    body, _, flag, read, unread = net.body(NUMBER, FLAG, (F32, [3]), (F32, [3]))
    graph = body.graph(flag, body.Tanh(read), body.Cos(body.Add(unread, read)))
    last, _ = net.Loop(net.feed(np.array(3)), "", wanted, x, body=graph, outputs=2)
    report = assert_like_runtime(net, last, "stablehlo")
    assert {"sin", "cos"} <= ops_in(report).keys() and not {"sin", "cos"} & ops_in(report, "simplify").keys()


def test_state_that_only_feeds_other_state_stays():
    net = Net()
    x = net.feed(floats(3))
    body, _, flag, first, second, third = net.body(NUMBER, FLAG, *[(F32, [3])] * 3)
    graph = body.graph(flag, body.Add(first, second), body.Mul(second, third), body.Cos(third))
    assert_like_runtime(net, net.Loop(net.feed(np.array(4)), "", x, x, x, body=graph, outputs=3)[0], "stablehlo")


def test_quantized_ops_in_a_branch_stay_integer(target):
    net = Net()
    x, scale = net.feed(every("int8")), grid(0.03, 5)

    def layer(branch, op):
        return branch.QuantizeLinear(getattr(branch, op)(branch.DequantizeLinear(x, *scale)), *grid(1 / 128, 0))

    y = either(net, net.feed(np.array(True)), lambda b: layer(b, "Tanh"), lambda b: layer(b, "Sigmoid"))
    report = assert_like_runtime(net, y, target)
    assert sorted(entry.op for entry in report.quantized_ops if entry.route != "float") == ["Sigmoid", "Tanh"]


def test_a_conditional_with_open_dimensions(tmp_path):
    net = Net()
    x, flag = net.input("x", ["rows", 3]), net.input("flag", [], bool)
    y = either(net, flag, lambda b: b.Softmax(x, axis=0), lambda b: b.Sub(x, b.ReduceMean(x, [0])))
    runs = [{"x": floats(rows, 3), "flag": np.array(rows % 2 == 0)} for rows in (4, 7, 1)]
    assert_each_run_like_runtime(net, [y], "stablehlo", tmp_path, runs, dynamic=True)


@quick_on("tosa")
@pytest.mark.parametrize("number", [-1, 1, 7])
def test_a_switch_from_stablehlo(target, number):
    from jax import lax

    def model(number, x, divisor):
        return lax.switch(
            number,
            [lambda: x + 1, lambda: x * 3, lambda: lax.cond(divisor == 0, lambda: -x, lambda: lax.div(x, divisor))],
        )

    assert_like_jax(model, [I32(number), np.array([7, -9, 40], I32), I32(0)], target)


@quick_on("tosa", "stablehlo")
def test_a_conditional_inside_a_reducer_from_stablehlo(target):
    from jax import lax

    def larger(a, b):
        return lax.cond(a > b, lambda: a * 1.0, lambda: b + 0.0)

    assert_like_jax(lambda x: lax.reduce(x, F32(-np.inf), larger, [1]), [floats(3, 5)], target)


@quick_on("stablehlo")
def test_a_guarded_division_from_tosa(target, tmp_path):
    net, y, runs = guarded_division()
    model = net.save(tmp_path / "m.onnx", y)
    converters.convert(model, "tosa", tmp_path, verify=False)
    assert_verified(converters.convert(tmp_path / "model.tosa", target, tmp_path / "out", inputs=runs[0]))
    for feeds in runs:
        assert_same(converters.run(tmp_path / "out", feeds), onnx_runtime(model, feeds))


def test_more_tensors_than_a_tosa_region_takes():
    net = Net()
    parts = [net.Sin(net.feed(floats(2, seed=n))) for n in range(70)]
    y = either(
        net, net.feed(np.array(False)), lambda b: [*map(b.Neg, parts)], lambda b: [*map(b.Abs, parts)], outputs=70
    )
    assert_like_runtime(net, net.Concat(*y, axis=0), "tosa")


def nested(depth):
    """Counts how many of the thresholds 0, 1, 2 and so on its input passes."""
    net = Net()
    x = net.feed(F32(depth - 1.5))

    def level(outer, number):
        if number == depth:
            return outer.Add(x, F32(100))
        passes = outer.Greater(x, F32(number))
        return either(outer, passes, lambda b: level(b, number + 1), lambda b: b.Mul(x, F32(number + 2)))

    return net, level(net, 0)


@pytest.mark.parametrize(("depth", "warnings"), [(MAX_NESTING, 0), (MAX_NESTING + 2, 1)])
def test_conditionals_deeper_than_tosa_allows_run_both_branches(depth, warnings):
    report = assert_like_runtime(*nested(depth), "tosa")
    assert codes(report, "warning").count("both_branches_run") == warnings


@quick_on("tosa", "stablehlo")
def test_conditionals_nest_as_deep_as_the_file_can(target):
    assert_like_runtime(*nested(28), target, may_show_little=True)  # Protobuf stops at 32 levels of graphs.
