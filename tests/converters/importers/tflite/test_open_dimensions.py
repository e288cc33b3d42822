"""TFLite models with -1 in their shape signatures, against LiteRT at several sizes: integers to the bit."""

import pytest

import converters
from converters.importers.formats import open_source
from tests.converters.importers.tflite.cases import INT32, filters, grid
from tests.support.checks import assert_same, assert_verified, codes
from tests.support.marks import extended
from tests.support.tflite import FLOAT, SAME, TANH, Kind, Tflite, random_array


def open_input(net, dtype, signature, example):
    return net.input("x", example, grid(net, dtype), shapeSignature=signature)


def size_of(net, x, axis):
    shape = net.op("SHAPE", x, out=INT32, outType=2)
    return net.op("STRIDED_SLICE", shape, [axis], [axis + 1], [1], shrinkAxisMask=1)


def packed(net, *sizes):
    return net.op("PACK", *sizes, out=INT32, valuesCount=len(sizes))


def image_layers(net, dtype):
    x, out = open_input(net, dtype, [1, -1, -1, 3], [1, 5, 6, 3]), lambda: grid(net, dtype, 8)
    strided = {"padding": SAME, "strideH": 2, "strideW": 3}
    y = net.op("CONV_2D", x, *filters(net, x, (4, 3, 4, 3)), out=out(), **strided)
    height, width = (size_of(net, x, axis) for axis in (1, 2))
    weights, bias = filters(net, y, (2, 3, 4, 4))
    doubled = packed(net, net.op("MUL", height, 2), net.op("MUL", width, 3))
    return [
        y,
        net.op("TRANSPOSE_CONV", packed(net, 1, height, width, 2), weights, y, bias, out=out(), **strided),
        *(net.op(f"{kind}_POOL_2D", x, filterHeight=3, filterWidth=2, **strided) for kind in ("MAX", "AVERAGE")),
        net.op("MEAN", x, [1, 2], out=grid(net, dtype, 2)),
        net.op("RESIZE_NEAREST_NEIGHBOR", x, doubled, halfPixelCenters=True),
        net.op("RESIZE_BILINEAR", x, doubled, halfPixelCenters=True),
        net.op("RESIZE_BILINEAR", y, packed(net, height, 4), alignCorners=True),
    ]


def attention(net, dtype):
    """Includes the shape arithmetic that TensorFlow writes for an einsum and for a dilated convolution."""
    x, out = open_input(net, dtype, [-1, -1, 8], [2, 5, 8]), lambda: grid(net, dtype, 16)
    batch, length = (size_of(net, x, axis) for axis in (0, 1))
    rows = net.op("UNSORTED_SEGMENT_PROD", net.op("SHAPE", x, out=INT32, outType=2), [0, 0, 1], 2)
    query = net.op(
        "FULLY_CONNECTED", net.op("RESHAPE", x, rows), *filters(net, x, (8, 8), per_channel=False), out=out()
    )
    heads = net.op("TRANSPOSE", net.op("RESHAPE", query, packed(net, batch, length, 2, 4)), [0, 2, 1, 3])
    scores = net.op("BATCH_MATMUL", heads, heads, out=out(), adjY=True)
    weights = net.op("SOFTMAX", scores, out=FLOAT if dtype == "float32" else Kind(dtype, 2**-8, -128), beta=1)
    extra = net.op("FLOOR_MOD", net.op("SUB", 4, net.op("FLOOR_MOD", length, 4)), 4)
    pads = net.op("RESHAPE", packed(net, 0, extra), [1, 2])
    blocks = net.op("SPACE_TO_BATCH_ND", x, [4], pads)
    return [
        net.op("BATCH_MATMUL", weights, heads, out=out()),
        blocks,
        net.op("BATCH_TO_SPACE_ND", blocks, [4], pads),
        net.op("GATHER", net.weights(9, 2), net.op("RANGE", 0, length, 1)),
        net.op("STRIDED_SLICE", x, [0, -1], [0, 0], [1, 1], beginMask=1, endMask=1, shrinkAxisMask=2),
        net.op("SLICE", x, packed(net, 0, net.op("FLOOR_DIV", length, 2), 0), [-1, -1, 3]),
    ]


def recurrent(net, dtype):
    x = open_input(net, dtype, [2, -1, 5], [2, 3, 5])
    layer = net.weights(6, 5), net.weights(6, 6), net.weights(6), net.state("h", [2, 6])
    return [net.op("UNIDIRECTIONAL_SEQUENCE_RNN", x, *layer, fusedActivationFunction=TANH)]


SIZES = {
    image_layers: ({"x_1": 8, "x_2": 9}, [(1, 1, 2, 3), (1, 4, 7, 3), (1, 7, 6, 3), (1, 8, 9, 3)]),
    attention: ({"x_0": 3, "x_1": 9}, [(1, 1, 8), (2, 4, 8), (3, 9, 8)]),
}


def assert_like_litert_at(net, shapes, folder):
    (index,) = net.graph.inputs
    for shape in shapes:
        net.feeds[index] = random_array(shape, net.feeds[index].dtype, net.random)
        assert_same(converters.run(folder, net.inputs), net.expected(), 1e-4)


@pytest.mark.parametrize("target", ["tosa", extended("stablehlo"), extended("hexagon"), extended("adreno")])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("layers", SIZES)
def test_any_size_within_the_bounds(layers, dtype, target, tmp_path):
    net, (bounds, shapes) = Tflite(), SIZES[layers]
    path = net.save(tmp_path / "m.tflite", *layers(net, dtype))
    assert_verified(converters.convert(path, target, tmp_path / "out", max_dims=bounds, diagnose_seconds=0))
    assert_like_litert_at(net, shapes, tmp_path / "out")


@pytest.mark.parametrize("layers", [attention, extended(image_layers)])
def test_dimensions_stay_open_without_a_bound(layers, tmp_path):
    net = Tflite()
    path = net.save(tmp_path / "m.tflite", *layers(net, "int8"))
    converters.convert(path, "stablehlo", tmp_path / "out", dynamic=True, verify=False)
    assert_like_litert_at(net, SIZES[layers][1], tmp_path / "out")


def test_a_recurrent_layer_takes_any_length(tmp_path):
    net = Tflite()
    path = net.save(tmp_path / "m.tflite", *recurrent(net, "float32"))
    converters.convert(path, "tosa", tmp_path / "out", max_dims={"x_1": 6}, verify=False)
    assert_like_litert_at(net, [(2, length, 5) for length in (1, 4, 6)], tmp_path / "out")


def test_an_operator_that_needs_a_number_is_refused_by_node(tmp_path):
    net = Tflite()
    x = open_input(net, "float32", [1, -1, 4, 3], [1, 5, 4, 3])
    half = net.op("CAST", net.op("MUL", net.op("CAST", size_of(net, x, 1), out=FLOAT), 0.5), out=INT32)
    outputs = net.op("RESIZE_NEAREST_NEIGHBOR", x, [7, 7], name="up"), net.op("FILL", packed(net, half), 1, name="fill")
    report = converters.convert(net.save(tmp_path / "m.tflite", *outputs), "tosa", tmp_path, max_dims={"x_1": 8})
    assert codes(report) == ["unbound_dimension"] * 2
    assert [(x.node, x.hint) for x in report.errors] == [(name, "Bind it: --dim x_1=N.") for name in ("up", "fill")]


def test_the_references_take_samples_of_different_shapes(tmp_path):
    net = Tflite()
    path = net.save(tmp_path / "m.tflite", net.op("NEG", open_input(net, "float32", [-1], [3]), name="y"))
    samples = [random_array([size], "float32", net.random) for size in (2, 5, 2)]
    for reference in open_source(path).references:
        for x, results in zip(samples, reference.run_all([{"x": x} for x in samples]), strict=True):
            assert_same(results, {"y": -x})
