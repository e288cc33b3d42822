"""One small model for each form of each TFLite operator. A case adds to a `Tflite`, and gives its outputs."""

from functools import partial

import numpy as np

from tests.support.tflite import FLOAT, RELU, RELU6, RELU_N1_TO_1, SAME, TANH, VALID, Kind

BOOL, INT32, INT64 = Kind("bool"), Kind("int32"), Kind("int64")
CASES = {}
# LiteRT computes these in float, so they may be a step off.
WITHIN_A_STEP = (
    "fully_connected-int16",
    "bilinear-uint8",
    "joined_grids-uint8",
    "curves-int16",
    "roots_and_logarithms-int16",
)
ALL, BYTES = ("float32", "int8", "uint8", "int16"), ("float32", "int8", "uint8")
SIGNED = ("float32", "int8", "int16")


def case(*dtypes):
    def add(function):
        for dtype in dtypes or ["float32"]:
            CASES[f"{function.__name__}-{dtype}"] = partial(function, dtype=dtype) if dtypes else function
        return function

    return add


def grid(net, dtype, reach=4.0):
    """Returns a type with a random scale and zero point, whose range is about ±reach."""
    if dtype not in ("int8", "uint8", "int16"):
        return Kind(dtype)
    scale = reach * net.random.uniform(0.7, 1.4) / (32768 if dtype == "int16" else 128)
    return Kind(
        dtype, scale, {"int8": 0, "uint8": 128}[dtype] + int(net.random.integers(-30, 30)) if "8" in dtype else 0
    )


def data(net, dtype, *shape, reach=4.0):
    return net.input(f"x{len(net.feeds)}", shape, grid(net, dtype, reach))


def filters(net, x, shape, axis=0, per_channel=True, hybrid=False):
    """Returns weights and a bias that suit the type of `x`."""
    dtype, channels = x.kind.dtype, shape[axis]
    if dtype == "float32" and not hybrid:
        return net.weights(*shape), net.weights(channels)
    scales = net.random.uniform(0.002, 0.006, channels if per_channel and dtype != "uint8" else 1).astype("float32")
    weights = net.weights(
        *shape, kind=Kind("uint8", scales, 120) if dtype == "uint8" else Kind("int8", scales, 0, axis)
    )
    if hybrid:
        return weights, net.weights(channels)
    wide, most = ("int64", 10**6) if dtype == "int16" else ("int32", 5000)
    bias = net.random.integers(-most, most, channels).astype(wide)
    return weights, net.constant(bias, Kind(wide, scales * np.float32(x.kind.scale)))


def _convolutions(net, dtype, **form):
    x = data(net, dtype, 2, 9, 8, 4)
    settings = [
        {"padding": SAME, "strideH": 2, "strideW": 1, "fusedActivationFunction": RELU6},
        {"padding": VALID, "strideH": 2, "strideW": 3, "dilationHFactor": 2},
    ]
    if form.get("hybrid"):
        del settings[1]["dilationHFactor"]
    outputs = [
        net.op("CONV_2D", x, *filters(net, x, (6, 3, 2, 4), **form), out=grid(net, dtype, 8), **one) for one in settings
    ]
    if form.get("per_channel", True):
        for multiplier, one in enumerate(settings, 1):
            operands = filters(net, x, (1, 3, 3, 4 * multiplier), axis=3, **form)
            outputs.append(
                net.op("DEPTHWISE_CONV_2D", x, *operands, out=grid(net, dtype), depthMultiplier=multiplier, **one)
            )
    return outputs


@case(*ALL)
def convolutions(net, dtype):
    return _convolutions(net, dtype)


@case()
def hybrid_convolutions(net):
    return _convolutions(net, "float32", hybrid=True) + _convolutions(net, "float32", hybrid=True, per_channel=False)


@case(*SIGNED)
def grouped_convolution(net, dtype):
    x = data(net, dtype, 1, 5, 5, 6)
    return [net.op("CONV_2D", x, *filters(net, x, (4, 2, 2, 3)), out=grid(net, dtype), strideH=1, strideW=1)]


@case("int16")
def convolution_with_32_bit_sums(net, dtype):
    x = data(net, dtype, 1, 5, 5, 3)
    weights, bias = filters(net, x, (4, 2, 2, 3))
    bias = net.weights(4, kind=Kind("int32", bias.kind.scale))
    return [net.op("CONV_2D", x, weights, bias, out=grid(net, dtype), strideH=1, strideW=1, quantizedBiasType=2)]


@case("int8", "uint8")
def last_bits_of_a_convolutions_factor(net, dtype):
    """Huge sums, each close to where the result changes."""
    kind = grid(net, dtype)
    x = net.input("x", [1, 8, 8, 1], kind, np.arange(-32, 32).reshape(1, 8, 8, 1) + kind.zero)
    weights = net.constant(np.ones((200, 1, 1, 1), dtype), Kind(dtype, np.float32(net.random.uniform(0.002, 0.006))))
    unit = np.float32(x.kind.scale) * weights.kind.scale
    bias = net.constant(((np.arange(-100, 100) + 0.5) * 10**7).astype("int32"), Kind("int32", unit))
    return [net.op("CONV_2D", x, weights, bias, out=Kind(dtype, unit * 10**7, x.kind.zero), strideH=1, strideW=1)]


@case("int8")
def last_bits_of_a_matrix_products_factor(net, dtype):
    """Sums of up to 2^24, with the last columns counting single units around a tie."""
    depth, scales = 1000, net.random.uniform(0.002, 0.006, 2).astype("float32")
    a = np.full((1, depth), 127)
    a[0, -1] = 1
    b = np.full((depth, 255), 127)
    b[-1] = np.arange(-127, 128)
    left, right = (net.input(f"x{n}", x.shape, Kind(dtype, scales[n]), x) for n, x in enumerate((a, b)))
    step = scales[0] * scales[1] * np.float32((depth - 1) * 127 * 127 / 100.5)
    return [net.op("BATCH_MATMUL", left, right, out=Kind(dtype, step))]


@case("int8")
def sums_of_every_pair(net, dtype):
    a, b = (net.input(f"x{n}", x.shape, grid(net, dtype), x) for n, x in enumerate(np.mgrid[-128:128, -128:128]))
    return [net.op(op, a, b, out=grid(net, dtype, 6)) for op in ("ADD", "SUB") for _ in range(4)]


@case("int16")
def last_bits_of_products(net, dtype):
    a, b, slope = data(net, dtype, 30000), data(net, dtype, 30000), data(net, "int8", 30000, reach=1)
    return [net.op("MUL", a, b, out=grid(net, dtype, 12)), net.op("PRELU", a, slope, out=grid(net, dtype))]


@case(*ALL)
def transposed_convolutions(net, dtype):
    x, outputs = data(net, dtype, 1, 4, 3, 3), []
    for padding, shape in ((SAME, [1, 8, 6, 5]), (SAME, [1, 7, 5, 5]), (VALID, [1, 9, 8, 5]), (VALID, [1, 10, 9, 5])):
        weights, bias = filters(net, x, (5, 3, 4, 3))
        settings = {"padding": padding, "strideH": 2, "strideW": 2}
        outputs.append(net.op("TRANSPOSE_CONV", shape, weights, x, bias, out=grid(net, dtype, 8), **settings))
    return outputs


@case()
def volumes(net):
    x, settings = data(net, "float32", 1, 4, 5, 3, 2), {"strideD": 1, "strideH": 2, "strideW": 1}
    forward = net.op("CONV_3D", x, net.weights(2, 3, 2, 2, 4), net.weights(4), **settings)
    return [
        forward,
        net.op("CONV_3D_TRANSPOSE", [1, 4, 10, 3, 3], net.weights(2, 3, 2, 3, 2), x, out=FLOAT, **settings),
    ]


@case(*ALL)
def fully_connected(net, dtype):
    x, out = data(net, dtype, 3, 2, 20), partial(grid, net, dtype, 8)
    weights, _ = filters(net, x, (7, 40))
    return [
        net.op("FULLY_CONNECTED", x, *filters(net, x, (9, 20), per_channel=False), out=out(), keepNumDims=True),
        net.op("FULLY_CONNECTED", x, *filters(net, x, (9, 20)), out=out(), fusedActivationFunction=RELU),
        net.op("FULLY_CONNECTED", x, weights, None, out=out()),
    ]


@case()
def hybrid_products(net):
    x, outputs = data(net, "float32", 3, 2, 20), []
    for asymmetric in (False, True):
        operands = filters(net, x, (9, 20), hybrid=True, per_channel=asymmetric)
        outputs.append(net.op("FULLY_CONNECTED", x, *operands, asymmetricQuantizeInputs=asymmetric))
        weights = net.weights(20, 8, kind=Kind("int8", 0.01))
        outputs.append(net.op("BATCH_MATMUL", x, weights, asymmetricQuantizeInputs=asymmetric))
    return outputs


@case("float32", "int8")
def four_bit_weights(net, dtype):
    x, nibbles = data(net, dtype, 2, 16), net.random.integers(0, 256, 48).astype("uint8")
    weights = net.constant(nibbles, Kind("int4", 0.05), shape=(6, 16))
    return [net.op("FULLY_CONNECTED", x, weights, None, out=grid(net, dtype, 8))]


@case(*SIGNED)
def batch_matmul(net, dtype):
    a, b, c = data(net, dtype, 2, 3, 4, 5), data(net, dtype, 3, 5, 6), data(net, dtype, 2, 1, 7, 4)
    out = partial(grid, net, dtype, 32)
    return [net.op("BATCH_MATMUL", a, b, out=out()), net.op("BATCH_MATMUL", a, c, out=out(), adjX=True, adjY=True)]


@case(*ALL)
def pools(net, dtype):
    x = data(net, dtype, 2, 9, 8, 3)
    settings = [
        {"padding": SAME, "filterHeight": 3, "filterWidth": 2, "fusedActivationFunction": RELU},
        {"padding": VALID, "filterHeight": 2, "filterWidth": 3},
    ]
    kinds = ["AVERAGE_POOL_2D", "MAX_POOL_2D", *(["L2_POOL_2D"] if dtype == "float32" else [])]
    return [net.op(kind, x, strideH=2, strideW=2, **one) for kind in kinds for one in settings]


@case(*ALL)
def arithmetic(net, dtype):
    a, b, c = data(net, dtype, 4, 30), data(net, dtype, 4, 30, reach=1), data(net, dtype, 30, reach=9)
    return [
        net.op("ADD", a, b, out=grid(net, dtype), fusedActivationFunction=RELU_N1_TO_1),
        net.op("ADD", a, c, out=grid(net, dtype, 8)),
        net.op("SUB", b, a, out=grid(net, dtype)),
        net.op("MUL", a, c, out=grid(net, dtype, 20), fusedActivationFunction=RELU),
        net.op("MAXIMUM", a, net.input("same", [30], a.kind)),
        net.op("MINIMUM", a, net.input("alike", [4, 1], a.kind)),
    ]


@case("int16")
def sums_on_powers_of_two(net, dtype):
    a, b = net.input("a", [200], Kind(dtype, 2**-12)), net.input("b", [200], Kind(dtype, 2**-15))
    return [net.op("ADD", a, b), net.op("SUB", a, b)]


@case("float32", "int8")
def squared_difference(net, dtype):
    return [net.op("SQUARED_DIFFERENCE", data(net, dtype, 5, 40), data(net, dtype, 40), out=grid(net, dtype, 40))]


@case(*BYTES, "int16", "int32")
def comparisons(net, dtype):
    a, b = data(net, dtype, 8, 20), data(net, dtype, 20)
    return [
        net.op(op, a, b, out=BOOL) for op in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
    ]


@case("float32", "int32")
def plain_arithmetic(net, dtype):
    a, b = data(net, dtype, 40), net.input("b", [40], Kind(dtype), np.resize([-7, 3, 2, -1, 5], 40))
    small = net.input("small", [40], Kind(dtype), np.resize([0, 1, 2, 3], 40))
    outputs = [net.op(op, a, b) for op in ("FLOOR_DIV", "FLOOR_MOD", "DIV", "ADD", "MUL")]
    outputs += [net.op("POW", b, small), net.op("ADD_N", a, b, a), net.op("NEG", a), net.op("SIGN", a)]
    if dtype == "int32":
        return [*outputs, net.op("BITWISE_XOR", a, b), net.op("RIGHT_SHIFT", a, small), net.op("CAST", a, out=FLOAT)]
    size = net.op("ABS", b)
    outputs += [net.op(op, a) for op in ("SIN", "COS", "FLOOR", "CEIL", "ROUND", "SQUARE")]
    outputs += [net.op(op, size) for op in ("SQRT", "RSQRT", "LOG")]
    return [
        *outputs,
        net.op("ATAN2", a, b),
        net.op("CAST", a, out=INT32),
        net.op("FAKE_QUANT", a, min=-1, max=2, numBits=8),
    ]


@case()
def logic(net):
    a, b, x = net.input("a", [3, 4], BOOL), net.input("b", [4], BOOL), data(net, "float32", 3, 4)
    outputs = [net.op("LOGICAL_AND", a, b), net.op("LOGICAL_OR", a, b), net.op("LOGICAL_NOT", a)]
    outputs += [net.op("REDUCE_ANY", a, [0]), net.op("REDUCE_ALL", a, [1], keepDims=True)]
    rows = net.op("SELECT", net.input("rows", [3], BOOL), x, net.weights(3, 4), out=FLOAT)
    return [*outputs, rows, net.op("SELECT_V2", b, x, [1.5], out=FLOAT)]


def _whole_range(net, dtype, reach=4.0):
    if dtype == "float32":
        return data(net, dtype, 4, 64)
    every = np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).reshape(-1, 64)
    return net.input("x", every.shape, grid(net, dtype, reach), every)


@case(*ALL)
def activations(net, dtype):
    x, out = _whole_range(net, dtype, 7), partial(grid, net, dtype)
    outputs = [net.op("RELU", x, out=out()), net.op("LEAKY_RELU", x, out=out(), alpha=0.1)]
    outputs.append(net.op("RELU6", x))
    unit = {"int8": Kind(dtype, 2**-8, -128), "uint8": Kind(dtype, 2**-8), "int16": Kind(dtype, 2**-15)}
    signed = {"int8": Kind(dtype, 2**-7), "uint8": Kind(dtype, 2**-7, 128), "int16": Kind(dtype, 2**-15)}
    outputs += [net.op("LOGISTIC", x, out=unit.get(dtype)), net.op("TANH", x, out=signed.get(dtype))]
    if dtype != "int16":
        outputs += [net.op(op, x, out=out()) for op in ("RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH")]
        outputs.append(net.op("PRELU", x, net.weights(64, kind=out(0.5)), out=out()))
    if dtype != "uint8":
        outputs.append(net.op("ABS", x, out=out()))
    return outputs


@case(*SIGNED)
def curves(net, dtype):
    x, out = _whole_range(net, dtype, 7), partial(grid, net, dtype)
    return [net.op("EXP", x, out=out(100)), *(net.op("GELU", x, out=out(), approximate=one) for one in (False, True))]


@case("float32", "int8")
def elu(net, dtype):
    return [net.op("ELU", _whole_range(net, dtype), out=grid(net, dtype))]


@case("int8", "int16")
def roots_and_logarithms(net, dtype):
    kind = Kind(dtype, 0.03, -128) if dtype == "int8" else Kind(dtype, 0.0003)
    x = net.input("x", [255], kind, np.linspace(kind.zero + 1, np.iinfo(dtype).max, 255))
    return [net.op("RSQRT", x, out=grid(net, dtype, 3)), net.op("LOG", x, out=grid(net, dtype))]


@case(*ALL)
def softmax(net, dtype):
    out = {"int8": Kind(dtype, 2**-8, -128), "uint8": Kind(dtype, 2**-8), "int16": Kind(dtype, 2**-15)}.get(dtype)
    inputs = data(net, dtype, 30, 10), data(net, dtype, 20, 3, reach=40), data(net, dtype, 2, 300, reach=6)
    outputs = [net.op("SOFTMAX", x, out=out, beta=beta) for x, beta in zip(inputs, (1, 0.7, 1), strict=True)]
    return (
        [*outputs, net.op("SOFTMAX", inputs[0], out=Kind("int16", 2**-16, -32768), beta=1)]
        if dtype == "int8"
        else outputs
    )


@case("int8", "int16")
def square_root(net, dtype):
    kind = grid(net, dtype)
    x = net.input("x", [500], kind, np.linspace(kind.zero, np.iinfo(dtype).max, 500))
    return [net.op("SQRT", x, out=grid(net, dtype, 2))]


@case("int16")
def scales_that_are_not_read(net, dtype):
    x = net.input("x", [6], grid(net, dtype), [-32768, -32767, -7, 0, 7, 32767])
    divisor = net.input("divisor", [6], grid(net, dtype), [1000, 3, 2, -5, -2, -30000])
    return [net.op("NEG", x), net.op("FLOOR_DIV", x, divisor), net.op("FLOOR_MOD", x, divisor)]


@case(*BYTES)
def log_softmax(net, dtype):
    out = {"int8": Kind(dtype, 1 / 16, 127), "uint8": Kind(dtype, 1 / 16, 255)}.get(dtype)
    return [net.op("LOG_SOFTMAX", data(net, dtype, 500, 10, reach=reach), out=out) for reach in (0.5, 4, 40)]


@case(*BYTES)
def l2_normalization(net, dtype):
    x, out = data(net, dtype, 1, 4, 5, 12), {"int8": Kind(dtype, 2**-7), "uint8": Kind(dtype, 2**-7, 128)}.get(dtype)
    return [net.op("L2_NORMALIZATION", x, out=out)]


@case(*ALL)
def reductions(net, dtype):
    x, out = data(net, dtype, 3, 5, 7, 8), partial(grid, net, dtype)
    return [
        net.op("MEAN", x, [1, 2], out=out(1), keepDims=True),
        net.op("MEAN", x, [-1, 3], out=x.kind),
        net.op("SUM", x, [1], out=out(12)),
        net.op("REDUCE_MAX", x, [0, 2]),
        net.op("REDUCE_MIN", x, 1, keepDims=True),
    ]


@case(*BYTES)
def orders(net, dtype):
    x = data(net, dtype, 4, 30)
    outputs = [net.op("ARG_MAX", x, 1, out=INT32, outputType=2), net.op("ARG_MIN", x, [0], out=INT64, outputType=4)]
    return [*outputs, *net.op("TOPK_V2", x, 3, out=[x.kind, INT32])]


@case()
def running_sums(net):
    x = data(net, "float32", 3, 6)
    outputs = [net.op("CUMSUM", x, 1, exclusive=a, reverse=b) for a in (False, True) for b in (False, True)]
    return [*outputs, net.op("REDUCE_PROD", x, [1]), net.op("UNSORTED_SEGMENT_PROD", x, [2, -1, 2], 4)]


@case("int8", "uint8", "int16")
def quantization(net, dtype):
    x, real = _whole_range(net, dtype), data(net, "float32", 100)
    ties = net.input("ties", [40], FLOAT, np.arange(-20, 20) / 8)
    outputs = [
        net.op("QUANTIZE", real, out=grid(net, dtype)),
        net.op("QUANTIZE", ties, out=Kind(dtype, 0.25, x.kind.zero)),
    ]
    others = {"int8": ["int8", "uint8", "int16"], "uint8": ["int8", "uint8"], "int16": ["int8", "int16"]}[dtype]
    return [
        *outputs,
        net.op("DEQUANTIZE", x, out=FLOAT),
        *(net.op("QUANTIZE", x, out=grid(net, one, 3)) for one in others),
    ]


def _resized(net, dtype, op):
    x = data(net, dtype, 1, 5, 4, 3)
    forms = [{}, {"alignCorners": True}, {"halfPixelCenters": True}]
    return [net.op(op, x, size, **form) for size in ([10, 8], [3, 11]) for form in forms]


@case(*ALL)
def bilinear(net, dtype):
    return _resized(net, dtype, "RESIZE_BILINEAR")


@case("float32", "int8")
def nearest(net, dtype):
    return _resized(net, dtype, "RESIZE_NEAREST_NEIGHBOR")


@case(*ALL)
def shapes(net, dtype):
    x = data(net, dtype, 2, 4, 6, 4)
    outputs = [
        net.op("RESHAPE", x, [-1, 8]),
        net.op("RESHAPE", x, newShape=[4, -1]),
        net.op("SQUEEZE", net.op("EXPAND_DIMS", x, -2), squeezeDims=[3]),
        net.op("TRANSPOSE", x, [3, 0, 2, 1]),
        net.op("CONCATENATION", x, x, axis=-2),
        net.op("PACK", x, x, valuesCount=2, axis=1),
        net.op("PAD", x, [[0, 0], [1, 2], [0, 1], [0, 0]]),
        net.op("PADV2", x, [[0, 1], [0, 0], [2, 0], [0, 0]], net.weights(1, kind=x.kind)),
        net.op("MIRROR_PAD", x, [[0, 0], [1, 3], [2, 0], [0, 0]], mode=0),
        net.op("MIRROR_PAD", x, [[0, 0], [1, 4], [2, 0], [0, 0]], mode=1),
        net.op("REVERSE_V2", x, [1]),
        net.op("BROADCAST_TO", net.op("RESHAPE", x, [1, -1]), [3, 192]),
        *net.op("UNPACK", x, out=[x.kind] * 2, num=2, axis=0),
        *net.op("SPLIT", 2, x, out=[x.kind] * 3, numSplits=3),
        *net.op("SPLIT_V", x, [1, -1], 1, out=[x.kind] * 2, numSplits=2),
        net.op("SPACE_TO_BATCH_ND", x, [2, 3], [[1, 1], [0, 3]]),
    ]
    if dtype == "int16":
        return outputs
    outputs += [net.op("DEPTH_TO_SPACE", x, blockSize=2), net.op("SPACE_TO_DEPTH", x, blockSize=2)]
    return [
        *outputs,
        net.op("TILE", x, [1, 2, 1, 3]),
        net.op("BATCH_TO_SPACE_ND", outputs[-3], [2, 3], [[1, 0], [0, 2]]),
    ]


@case("uint8")
def joined_grids(net, dtype):
    return [net.op("CONCATENATION", data(net, dtype, 3, 40), data(net, dtype, 2, 40, reach=1), axis=0)]


@case()
def computed_shapes(net):
    x = data(net, "float32", 3, 4)
    shape = net.op("SHAPE", x, out=INT32, outType=2)
    length = net.op("STRIDED_SLICE", shape, [1], [2], [1], shrinkAxisMask=1)
    return [
        net.op("RESHAPE", x, net.op("PACK", length, -1, valuesCount=2)),
        net.op("ADD", x, net.op("FILL", net.op("BROADCAST_ARGS", shape, [2, 1, 1]), 2.5, out=FLOAT)),
        net.op("ADD", x, net.op("CAST", net.op("RANGE", 0, length, 1), out=FLOAT)),
        net.op("ADD", x, net.op("ZEROS_LIKE", x)),
        net.op("MUL", x, net.op("CAST", net.op("RANK", x, out=INT32), out=FLOAT)),
    ]


@case("float32", "int8")
def indexing(net, dtype):
    x, rows = data(net, dtype, 3, 5, 6), net.input("rows", [3, 2], INT32, [[0, 2], [1, 1], [2, 0]])
    starts = net.input("starts", [3], INT32, [1, 0, 2])
    return [
        net.op("SLICE", x, [1, 0, 2], [2, -1, 3]),
        net.op("SLICE", x, starts, [2, 3, 4]),
        net.op("STRIDED_SLICE", x, [0, -1, 1], [2, 0, 0], [1, -2, 2], endMask=4),
        net.op("STRIDED_SLICE", x, [0, 0, -2], [0, 0, -1], [1, 1, 1], ellipsisMask=1, newAxisMask=2, shrinkAxisMask=4),
        net.op("STRIDED_SLICE", x, [1, 1, 2], [2, 3, 2], [1, 1, 1], offset=True),
        net.op("GATHER", x, rows, axis=1),
        net.op("GATHER", x, rows, axis=2, batchDims=1),
        net.op("GATHER_ND", x, rows),
        net.op("DYNAMIC_UPDATE_SLICE", x, net.input("update", [2, 5, 5], x.kind), starts),
    ]


@case()
def placing(net):
    x, rows = data(net, "float32", 3, 4), net.input("rows", [3], INT32, [2, 0, 2])
    return [
        net.op("SCATTER_ND", net.op("RESHAPE", rows, [3, 1]), x, [5, 4], out=FLOAT),
        net.op("ONE_HOT", rows, 4, 2.0, -1.0, out=FLOAT, axis=-1),
        net.op("EMBEDDING_LOOKUP", rows, net.weights(5, 4), out=FLOAT),
        net.op("EMBEDDING_LOOKUP", rows, net.weights(5, 4, kind=Kind("int8", 0.1)), out=FLOAT),
        net.op("EMBEDDING_LOOKUP", rows, net.weights(3, 4, kind=Kind("int8", [0.1, 0.2, 0.3])), out=FLOAT),
        net.op("REVERSE_SEQUENCE", x, net.input("lengths", [3], INT32, [2, 1, 2]), seqDim=1, batchDim=0),
        net.op("MATRIX_DIAG", x),
        net.op("MATRIX_SET_DIAG", x, net.weights(3)),
        net.op("DILATE", x, [2, 3], 0.5),
        net.op("BITCAST", rows, out=Kind("uint32")),
    ]


@case()
def stablehlo_operators(net):
    a, b, inner = data(net, "float32", 3, 4), data(net, "float32", 3, 4), net.subgraph()
    body = inner.returns(inner.op("TANH", inner.op("MUL", inner.input("a", [3, 4]), inner.input("b", [3, 4]))))
    outputs = [net.op(f"STABLEHLO_{op}", a, b) for op in ("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM")]
    pads = {"edgePaddingLow": [1, -1], "edgePaddingHigh": [0, 2], "interiorPadding": [1, 0]}
    composite = net.op("STABLEHLO_COMPOSITE", a, b, decompositionSubgraphIndex=body, compositeAttributes=[0])
    net.graph.operators[-1].builtinOptions2.name = "my.gate"
    return [*outputs, composite, net.op("STABLEHLO_PAD", a, 0.5, **pads)]


@case()
def control_flow(net):
    x, count = data(net, "float32", 4), net.input("count", [], INT32, 2)
    condition, body, then, otherwise = (net.subgraph() for _ in range(4))
    state = [[one.input("i", [], INT32), one.input("x", [4])] for one in (condition, body)]
    condition.returns(condition.op("LESS", state[0][0], 6, out=BOOL))
    body.returns(body.op("ADD", state[1][0], 1), body.op("TANH", body.op("ADD", state[1][1], [0.5])))
    then.returns(then.op("NEG", then.input("x", [4])))
    otherwise.returns(otherwise.op("EXP", otherwise.input("x", [4])))
    _, last = net.op(
        "WHILE", count, x, out=[INT32, FLOAT], condSubgraphIndex=condition.index, bodySubgraphIndex=body.index
    )
    branches = {"thenSubgraphIndex": then.index, "elseSubgraphIndex": otherwise.index}
    return [net.op("IF", net.op(op, count, 3, out=BOOL), last, out=FLOAT, **branches) for op in ("LESS", "GREATER")]


def _matrix(net, hybrid, *shape):
    return net.weights(*shape, kind=Kind("int8", net.random.uniform(0.003, 0.006)) if hybrid else FLOAT)


def _lstm_weights(net, hybrid, coupled=False, peepholes=False, width=6):
    """Returns the weights for 5 inputs and 6 cells. Another width takes a projection."""
    gates = [not coupled, True, True, True]
    weights = [_matrix(net, hybrid, 6, depth) if has else None for depth in (5, width) for has in gates]
    weights += [_matrix(net, hybrid, 6) if has and peepholes else None for has in gates[:3]]
    weights += [net.weights(6) if has else None for has in gates]
    return weights + ([_matrix(net, hybrid, width, 6), net.weights(width)] if width != 6 else [None, None])


def _states(net, width=6):
    return [net.state(f"hidden{len(net.feeds)}", [2, width]), net.state(f"memory{len(net.feeds)}", [2, 6])]


def _lstms(net, hybrid):
    x, op, settings = data(net, "float32", 2, 2, 5), "UNIDIRECTIONAL_SEQUENCE_LSTM", {"fusedActivationFunction": TANH}
    norms = [net.weights(6) for _ in range(4)]
    whole = _lstm_weights(net, hybrid, peepholes=True, width=4)
    clipped = {"cellClip": 0.8, "projClip": 0.6, "timeMajor": True, "asymmetricQuantizeInputs": hybrid}
    both = [*_lstm_weights(net, hybrid), *_lstm_weights(net, hybrid), *_states(net), *_states(net), *[None] * 9]
    return [
        net.op(op, x, *_lstm_weights(net, hybrid, coupled=True), *_states(net), **settings),
        net.op(op, x, *whole, *_states(net, 4), *norms, **clipped, **settings),
        net.op("LSTM", data(net, "float32", 2, 5), *_lstm_weights(net, hybrid), *_states(net), **settings),
        net.op("BIDIRECTIONAL_SEQUENCE_LSTM", x, *both, mergeOutputs=True, **settings),
    ]


def _rnns(net, hybrid):
    x, step = data(net, "float32", 2, 3, 5), data(net, "float32", 2, 5)

    def layer():
        return [
            _matrix(net, hybrid, 6, 5),
            _matrix(net, hybrid, 6, 6),
            net.weights(6),
            net.state(f"h{len(net.feeds)}", [2, 6]),
        ]

    memory = [_matrix(net, hybrid, 8, 5), _matrix(net, hybrid, 8, 3), net.weights(4), net.state("filters", [2, 24])]
    both = [*layer(), *layer(), None, None, None]
    return [
        net.op("RNN", step, *layer(), fusedActivationFunction=RELU),
        net.op("UNIDIRECTIONAL_SEQUENCE_RNN", x, *layer(), fusedActivationFunction=TANH),
        *net.op("BIDIRECTIONAL_SEQUENCE_RNN", x, *both, out=[FLOAT, FLOAT], fusedActivationFunction=TANH),
        net.op("SVDF", step, *memory, rank=2, fusedActivationFunction=RELU),
    ]


for _name, _layers in (("lstms", _lstms), ("rnns", _rnns)):
    CASES[f"{_name}-float32"] = partial(_layers, hybrid=False)
    CASES[f"hybrid_{_name}-float32"] = partial(_layers, hybrid=True)


@case("int8")
def integer_lstms(net, dtype):
    x, outputs = data(net, dtype, 2, 4, 5), []
    for coupled, width in ((False, 6), (True, 6), (False, 4)):
        gates, kept = [not coupled, True, True, True], grid(net, dtype, 1)
        weights = [_matrix(net, True, 6, depth) if has else None for depth in (5, width) for has in gates]
        weights += [net.weights(6, kind=Kind("int16", 2e-5)) if has and coupled else None for has in gates[:3]]
        weights += [net.weights(6, kind=Kind("int32", 1e-4)) if has else None for has in gates]
        weights += [_matrix(net, True, 4, 6), net.weights(4, kind=Kind("int32", 1e-4))] if width == 4 else [None, None]
        states = (
            net.state(f"h{len(outputs)}", [2, width], kept),
            net.state(f"c{len(outputs)}", [2, 6], Kind("int16", 2**-11)),
        )
        inner = [*[Kind("int16", 2**-12)] * 4, grid(net, dtype, 1) if width == 4 else kept]
        settings = {"intermediates": inner, "fusedActivationFunction": TANH, "cellClip": 10.0, "out": kept}
        outputs.append(net.op("UNIDIRECTIONAL_SEQUENCE_LSTM", x, *weights, *states, *[None] * 4, **settings))
    return outputs


@case("int8")
def normalized_integer_lstm(net, dtype):
    kept = grid(net, dtype, 1)
    weights = [_matrix(net, True, 6, depth) for depth in (5, 4) for _ in range(4)]
    biases = [net.constant(net.random.integers(-(10**7), 10**7, 6).astype("int32")) for _ in range(4)]
    weights += [None, None, None, *biases, _matrix(net, True, 4, 6), None]
    states = net.state("hidden", [8, 4], kept), net.state("memory", [8, 6], Kind("int16", 2**-11))
    norms = [net.weights(6, kind=Kind("int16", 3e-5)) for _ in range(4)]
    inner = [*(Kind("int16", scale) for scale in (2e-5, 1e-4, 1e-2, 5)), Kind(dtype, 1 / 128, -128)]
    operands = data(net, dtype, 8, 5), *weights, *states, *norms
    return [net.op("LSTM", *operands, intermediates=inner, fusedActivationFunction=TANH, out=kept)]


@case("int8")
def integer_svdf(net, dtype):
    x, state = data(net, dtype, 2, 5), net.state("filters", [2, 24], Kind("int16", 2e-4))
    weights = (
        _matrix(net, True, 8, 5),
        net.weights(8, 3, kind=Kind("int16", 2e-5)),
        net.weights(4, kind=Kind("int32", 4e-9)),
    )
    return [net.op("SVDF", x, *weights, state, out=grid(net, dtype, 8), rank=2, fusedActivationFunction=RELU)]
