"""Random small graphs under pairs of options. Each must verify, and agree with ONNX Runtime here in the test."""

import itertools

import numpy as np
import onnx
import pytest

import converters
from tests.support.checks import assert_verified, codes, onnx_runtime
from tests.support.marks import extended
from tests.support.random_graphs import WIDTH, RandomGraph

OPTIONS = {
    "int8": {"quantize": "int8"},
    "w8a16": {"quantize": "w8a16"},
    "w4": {"quantize": "w4"},
    "max_dims": {"max_dims": {"width": WIDTH + 3}},
    "per_layer": {"per_layer": True},
    "canonical": {"canonicalize_qnn": True},
    "whole": {"canonicalize_qnn": False},
    "quantized_io": {"quantized_io": True},
    "int_profile": {"profile": "int"},
    "dynamic": {"dynamic": True},
    "fp16": {"precision": "fp16"},
    "buffers": {"storage": "buffer"},
    "v75": {"arch": "v75"},
}
EVERYWHERE = ["int8", "w8a16", "w4", "max_dims"]
ROUTES = {
    "tosa": ("tosa", {}, ["per_layer", "whole", "quantized_io", "int_profile"]),
    "stablehlo": ("stablehlo", {}, ["per_layer", "whole", "quantized_io", "dynamic"]),
    "hexagon": ("hexagon", {}, ["canonical", "quantized_io", "v75"]),
    "adreno": ("adreno", {}, ["canonical", "quantized_io", "fp16", "buffers"]),
    "qnn": ("hexagon", {"backend": "qnn"}, ["per_layer", "v75"]),
}
NEEDS = {"quantized_io": {"int8", "w8a16"}, "int_profile": {"int8"}}
COUNTS = {"tosa": 15, "stablehlo": 20, "hexagon": 14, "adreno": 20, "qnn": 55}  # Every pair occurs at least once.
QUICK = {0, 9, 1004, 1012, 2001, 3004, 4009, 4017, 4024, 4028, 4030, 4037}


def go_together(a, b):
    are_met = all(other in NEEDS.get(one, [other]) for one, other in ((a, b), (b, a)))
    return are_met and OPTIONS[a].keys().isdisjoint(OPTIONS[b])


def cases():
    """Yields each route's pairs in turn, every time with a new graph."""
    for number, (route, (*_, own)) in enumerate(ROUTES.items()):
        pairs = [pair for pair in itertools.combinations(EVERYWHERE + own, 2) if go_together(*pair)]
        for seed, pair in zip(range(1000 * number, 1000 * number + COUNTS[route]), itertools.cycle(pairs)):
            case = pytest.param if seed in QUICK else extended
            yield case(route, pair, seed, id=f"{route}-{'-'.join(pair)}-{seed}")


def rms(x):
    return np.sqrt(np.mean(np.square(x, dtype=float)))


@pytest.mark.parametrize(("route", "pair", "seed"), list(cases()))
def test_a_random_graph_converts_under_a_pair_of_options(tmp_path, route, pair, seed):
    target, options, _ = ROUTES[route]
    options = options | OPTIONS[pair[0]] | OPTIONS[pair[1]]
    is_open = "max_dims" in options or "dynamic" in options
    graph, out = RandomGraph(seed, is_open, wide_matmul="w4" in pair), tmp_path / "out"
    onnx.save(graph.model, model := tmp_path / "m.onnx")
    samples = graph.samples(8)
    assert_verified(
        report := converters.convert(model, target, out, inputs={"x": samples}, diagnose_seconds=0, **options)
    )
    assert "compiled_as_written" not in codes(report, "warning")

    feeds = {"x": samples[-1, ..., : WIDTH - 2 if is_open else WIDTH]}
    actual, expected = converters.run(out, feeds), onnx_runtime(model, feeds)
    quantized = onnx_runtime(out / "model.quantized.onnx", feeds) if "quantize" in options else expected
    in_half = graph.dtype == np.float16 or route == "qnn" or "fp16" in pair
    for name, want in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (want.dtype, want.shape)
        loss = rms(quantized[name].astype(float) - want)
        assert loss <= 0.3 * rms(want), name
        # Two right implementations of a quantized model round independently, which costs √2 times its loss.
        assert rms(actual[name].astype(float) - quantized[name]) <= 1.5 * loss + (1e-2 if in_half else 1e-4) * rms(want)
