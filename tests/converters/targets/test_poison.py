"""A run whose results don't hold can't pass for one whose results do."""

import numpy as np
import pytest

import converters
from converters.diagnostics import ConversionError
from converters.engines.bundle import EntryCall
from converters.ir.module import MAIN
from converters.targets.bundles import open_bundle
from tests.support.checks import assert_same, assert_verified, codes, onnx_runtime
from tests.support.models import Net

NARROW_TARGETS = pytest.mark.parametrize(
    ("target", "options"), [("tosa", {}), ("hexagon", {"backend": "qnn"})], ids=["tosa", "qnn"]
)


def as_an_app_runs_it(folder, inputs):
    """Returns the artifact's raw outputs, without the checks that `converters.run` makes."""
    bundle = open_bundle(folder)
    (outputs,), _ = bundle.run_padded([bundle.padded(EntryCall(MAIN, inputs))])
    return outputs


@NARROW_TARGETS
@pytest.mark.parametrize(
    ("build", "fitting", "overflowing"),
    [
        (lambda n, x: n.Mul(x, x, name="wide"), [46340, -3, 7], [46341, -3, 7]),
        (lambda n, x: n.Add(x, x, name="wide"), [2**30 - 1, 1 - 2**30, 7], [2**30, 0, 7]),
        (lambda n, x: n.ReduceSum(x, name="wide"), [2**29, 2**29, 5], [2**30, 2**30, 5]),
        (lambda n, x: n.Mod(n.Mul(x, np.int64(48271), name="wide"), np.int64(1009)), [40000, 3, 7], [50000, 3, 7]),
    ],
    ids=["product", "sum", "total", "hash"],
)
def test_64_bit_integers_are_right_or_poisoned(tmp_path, target, options, build, fitting, overflowing):
    net = Net()
    model = net.save(tmp_path / "m.onnx", build(net, net.input("x", [3], np.int64)))
    assert_verified(report := converters.convert(model, target, out := tmp_path / "out", **options))
    assert report.overflow_guards == ["wide"]
    assert_same(converters.run(out, {"x": np.int64(fitting)}), onnx_runtime(model, {"x": np.int64(fitting)}))

    (raw,) = as_an_app_runs_it(out, {"x": np.int64(overflowing)}).values()
    assert (raw == (-(2**31) if target == "tosa" else 1 - 2**31)).all()
    with pytest.raises(ConversionError, match='"wide" may need more than'):
        converters.run(out, {"x": np.int64(overflowing)})


@NARROW_TARGETS
def test_a_float_that_follows_an_overflow_is_poisoned(tmp_path, target, options):
    net = Net()
    x = net.input("x", [2], np.int64)
    model = net.save(tmp_path / "m.onnx", net.Cast(net.Mod(net.Mul(x, x), np.int64(7)), to=1))
    assert_verified(converters.convert(model, target, tmp_path / "out", **options))
    with pytest.raises(ConversionError, match="may need more than"):
        converters.run(tmp_path / "out", {"x": np.int64([100_000, 2])})


@NARROW_TARGETS
def test_an_input_beyond_32_bits_is_not_cut_off(tmp_path, target, options):
    net = Net()
    converters.convert(
        net.save(tmp_path / "m.onnx", net.Max(net.input("x", [2], np.int64), np.int64(3))),
        target,
        tmp_path / "out",
        **options,
    )
    with pytest.raises(ConversionError, match="int32"):
        converters.run(tmp_path / "out", {"x": np.int64([2**32 + 5, 2])})


def test_integers_whose_ranges_fit_need_no_guard(tmp_path):
    net = Net()
    best = net.ArgMax(net.input("x", [4, 100]), axis=1)
    model = net.save(tmp_path / "m.onnx", net.Add(net.Mul(best, np.int64(5000)), best))
    assert_verified(report := converters.convert(model, "tosa", tmp_path / "out"))
    assert report.overflow_guards == []


def test_an_overflow_that_only_booleans_could_show_is_refused(tmp_path):
    net = Net()
    x = net.input("x", [2], np.int64)
    report = converters.convert(
        net.save(tmp_path / "m.onnx", net.Greater(net.Mul(x, x, name="wide"), x)), "tosa", tmp_path
    )
    assert (codes(report), report.errors[0].node) == (["unsupported_type"], "wide")


def test_a_size_over_its_bound_poisons_the_outputs(tmp_path, target):
    net = Net()
    x = net.input("x", [8])
    kept = net.Compress(x, net.Greater(x, np.float32(0)), name="kept", outputs=["y"])
    model = net.save(tmp_path / "m.onnx", (kept, np.float32, ["n"]))
    few = {"x": np.float32([1, -1, 2, -2, -3, -4, -5, -6])}
    assert_verified(converters.convert(model, target, out := tmp_path / "out", max_dims={"kept": 3}, inputs=few))
    assert as_an_app_runs_it(out, few)["y"].tolist() == [1, 2, 0]
    assert np.isnan(as_an_app_runs_it(out, {"x": np.ones(8, np.float32)})["y"]).all()
