"""Without verification too, a TOSA artifact is within level 8K, or the model is refused."""

import numpy as np
import pytest

import converters
from converters.targets.bundles import open_bundle
from tests.support.checks import assert_same, codes, onnx_runtime
from tests.support.marks import extended
from tests.support.models import Net, floats


def loop(net, states, captures, shape=(2,)):
    outer = [net.Cos(net.feed(floats(*shape, seed=n))) for n in range(captures)]
    body, _, flag, *state = net.body((np.int64, []), (bool, []), *[(np.float32, list(shape))] * states)
    following = [body.Sin(x) for x in state]
    for x in outer:
        following[0] = body.Mul(body.Sin(following[0]), x)
    first = [net.feed(floats(*shape, seed=100 + n)) for n in range(states)]
    results = net.Loop(net.feed(np.array(3)), "", *first, body=body.graph(flag, *following), outputs=states)
    return [(name, np.float32, shape) for name in ([results] if states == 1 else results)]


def nested(net, depth):
    x, flag = net.feed(floats(2)), net.feed(np.array(True))

    def choice(outer, level):
        (then,), (otherwise,) = outer.body(), outer.body()
        inner = then.Sin(choice(then, level + 1) if level < depth else x)
        return outer.If(flag, then_branch=then.graph(inner), else_branch=otherwise.graph(otherwise.Cos(x)))

    return [(choice(net, 1), np.float32, [2])]


CASES = {
    "state at the limit": lambda net: loop(net, 63, 0),
    "state above it": lambda net: loop(net, 70, 0),
    "captures above it": lambda net: loop(net, 1, 70),
    "both together": lambda net: loop(net, 40, 40),
    "inputs and outputs": lambda net: [net.Sin(net.feed(floats(2, seed=n))) for n in range(70)],
    "nesting at the limit": lambda net: nested(net, 5),
    "nesting above it": lambda net: nested(net, 8),
    "kernel": lambda net: [net.MaxPool(net.feed(floats(1, 1, 9000)), kernel_shape=[8500])],
    "stride": lambda net: [net.Conv(net.feed(floats(1, 1, 20000)), floats(1, 1, 2), strides=[9000])],
    "dilation": lambda net: [net.Conv(net.feed(floats(1, 1, 20000)), floats(1, 1, 2), dilations=[9000])],
    "scale": lambda net: [net.Resize(net.feed(floats(1, 1, 2, 2)), "", np.float32([1, 1, 300, 1]), mode="linear")],
    "rank": lambda net: [net.ReduceSum(net.Transpose(net.Reshape(net.feed(floats(128)), [2] * 7)), [0, 1], keepdims=0)],
}
REFUSED = {"stride", "dilation"}


@pytest.mark.parametrize("case", [extended(case) if case == "kernel" else case for case in CASES])
def test_every_limit_of_the_level(tmp_path, case):
    net = Net()
    model = net.save(tmp_path / "m.onnx", *CASES[case](net))
    report = converters.convert(model, "tosa", tmp_path, verify=False)
    assert set(codes(report)) == ({"not_legalizable"} if case in REFUSED else set())
    if not report.errors:
        open_bundle(tmp_path).engine.validate()
        assert_same(converters.run(tmp_path, net.feeds), onnx_runtime(model, net.feeds), 1e-4)
