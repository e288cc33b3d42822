"""Extremes and sorts of int64 along a padded axis, on the targets that compute int64 in 32 bits."""

import numpy as np
import pytest

import converters
from converters.diagnostics import ConversionError
from tests.support.checks import assert_same, assert_verified, codes, onnx_runtime
from tests.support.models import Net

TOSA, QNN = ("tosa", {}), ("hexagon", {"backend": "qnn"})
ROWS = [
    [[-7, -3], [4, 4]],
    [[5, 49407, 0, 49407, 0], [-9, -2, -2, -9, -5]],
    [[3, 3, 3, 3, 3, 3, 3, 3, 3], [8, -1, 6, -1, 0, 8, 2, -60000, 7]],
]
AT_THE_LIMITS = [[-(2**31)] * 3, [2**31 - 1] * 3]


def assert_right_on(model, folder, samples):
    for x in map(np.int64, samples):
        assert_same(converters.run(folder, {"x": x}), onnx_runtime(model, {"x": x}))


@pytest.mark.parametrize(("target", "options"), [TOSA, QNN], ids=["tosa", "qnn"])
def test_extremes_and_top_k(target, options, tmp_path):
    net = Net()
    x = net.input("x", [2, "n"], np.int64)
    outputs = [op(x, axis=1, select_last_index=last) for op in (net.ArgMax, net.ArgMin) for last in (0, 1)]
    outputs += [net.ReduceMax(x, [1]), net.ReduceMin(x, [1])]
    outputs += [name for largest in (0, 1) for name in net.TopK(x, [2], largest=largest, outputs=2)]
    model = net.save(tmp_path / "m.onnx", *outputs)
    assert_verified(report := converters.convert(model, target, tmp_path / "out", max_dims={"n": 9}, **options))
    assert report.overflow_guards == []
    assert_right_on(model, tmp_path / "out", [*ROWS, AT_THE_LIMITS] if target == "tosa" else ROWS)


def test_unique(tmp_path):
    net = Net()
    x = net.input("x", ["n"], np.int64)
    model = net.save(tmp_path / "m.onnx", *net.Unique(x, outputs=4), net.Unique(x, sorted=0))
    assert converters.convert(model, "tosa", tmp_path / "out", max_dims={"n": 9}, verify=False).errors == []
    assert_right_on(model, tmp_path / "out", [[-4], ROWS[1][1], ROWS[2][1], [2**31 - 1, -(2**31), 2**31 - 1]])


def test_the_maximum_of_nothing_needs_64_bits_and_says_so(tmp_path):
    net = Net()
    x = net.input("x", [4], np.int64)
    largest = net.ReduceMax(net.Compress(x, net.Less(x, np.int64(0))), name="largest")
    model = net.save(tmp_path / "m.onnx", net.Cast(largest, to=1))
    assert converters.convert(model, "tosa", tmp_path / "out", verify=False).errors == []
    assert_right_on(model, tmp_path / "out", [[-8, 3, -5, 9], [-1, -1, -2, -3]])
    with pytest.raises(ConversionError, match='"largest" may need more than'):
        converters.run(tmp_path / "out", {"x": np.int64([1, 2, 3, 4])})


@pytest.mark.parametrize(("target", "options"), [TOSA, QNN], ids=["tosa", "qnn"])
def test_the_models_own_filler_is_still_refused(target, options, tmp_path):
    net = Net()
    x = net.input("x", ["n"], np.int64)
    model = net.save(tmp_path / "m.onnx", net.ReduceMax(net.Where(net.Less(x, 0), x, -(2**63), name="own")))
    report = converters.convert(model, target, tmp_path / "out", max_dims={"n": 9}, **options)
    assert (codes(report), report.errors[0].node) == (["unsupported_type"], "own")
