"""TOSA 1.0 as a source. Every result is compared with Arm's reference model running that source."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tosa_tools import tosa_serializer

from converters.importers.tosa.ops import tosa_op
from tests.support.checks import ALL_TARGETS, assert_verified, codes
from tests.support.mlir import Tosa, assert_exact, assert_round_trip, convert_source, ops_in, tool
from tests.support.models import floats, integers
from tests.support.quantized import every

I8, I16, I32, F16, F32 = np.int8, np.int16, np.int32, np.float16, np.float32
POOL = {"kernel": [3, 2], "stride": [2, 1], "pad": [1, 1, 1, 0]}


def layers(m, x, dtype):
    """Every operator with a window, on [1, 5, 4, 2]."""
    wide, sums = (I32, "i32") if dtype == I8 else (dtype, "f32")
    zeros = (I8(-7), I8(3)) if dtype == I8 else (dtype(0), dtype(0))

    def data(*shape):
        return integers(I8, *shape) if dtype == I8 else floats(*shape, dtype=dtype)

    bias, common = data(4).astype(wide), {"dtype": wide, "acc_type": sums}
    plane = {"pad": [1, 0, 0, 2], "stride": [2, 1], "dilation": [1, 2], **common}
    volume = m.reshape(x, [1, 5, 2, 2, 2], shape=(1, 5, 2, 2, 2))
    rows = m.reshape(x, [2, 5, 4], shape=(2, 5, 4))
    doubled = [4, 2, 4, 2], [-1, -1], [1, 1]
    return [
        m.conv2d(x, data(4, 2, 2, 2), bias, *zeros, shape=(1, 3, 4, 4), **plane),
        m.depthwise_conv2d(x, data(2, 2, 2, 2), bias[:1], *zeros, shape=(1, 3, 4, 4), **plane),
        m.conv3d(
            volume,
            data(4, 2, 1, 2, 2),
            bias,
            *zeros,
            shape=(1, 4, 2, 1, 4),
            pad=[0] * 6,
            stride=[1] * 3,
            dilation=[1] * 3,
            **common,
        ),
        m.transpose_conv2d(
            x, data(4, 3, 2, 2), bias, *zeros, shape=(1, 11, 5, 4), out_pad=[-1, 1, 0, 0], stride=[2, 1], **common
        ),
        m.matmul(rows, data(2, 4, 3), *zeros, shape=(2, 5, 3), dtype=I32 if dtype == I8 else F32),
        m.max_pool2d(x, shape=(1, 3, 4, 2), **POOL),
        m.avg_pool2d(x, *zeros, shape=(1, 3, 4, 2), acc_type=sums, **POOL),
        m.resize(x, *doubled, shape=(1, 10, 8, 2), dtype=wide, mode="BILINEAR"),
        m.resize(x, [3, 2, 2, 3], [0, 0], [0, 0], shape=(1, 7, 3, 2), mode="NEAREST_NEIGHBOR"),
        m.argmax(x, axis=1, shape=(1, 4, 2), dtype=I32),
        m.concat(m.reverse(x, axis=2), m.tile(x, [1, 2, 1, 1], shape=(1, 10, 4, 2)), axis=1, shape=(1, 15, 4, 2)),
        m.pad(m.transpose(rows, perms=[2, 0, 1], shape=(4, 2, 5)), [0, 1, 2, 0, 0, 0], dtype(5), shape=(5, 4, 5)),
        m.gather(rows, m.feed(I32([[4, 0, 0], [1, 2, 3]])), shape=(2, 3, 4)),
        m.scatter(rows, m.feed(I32([[4, 0], [1, 2]])), m.slice(rows, [0, 2, 0], [2, 2, 4], shape=(2, 2, 4))),
    ]


def integer_program():
    m = Tosa()
    outputs = layers(m, m.feed(integers(I8, 1, 5, 4, 2)), I8)
    a, b = (m.feed(integers(I32, 3, 8, seed=seed) >> 2) for seed in (0, 1))
    byte, amount = m.feed(every(I8)), m.feed(integers(I32, 1, 8) % 32)
    short, by_bits = m.feed(integers(I16, 256)), (every(I8) % 8)
    more, equal = m.greater(a, b, dtype=bool), m.equal(a, m.maximum(a, b), dtype=bool)
    outputs += [
        getattr(m, name)(a, b) for name in ("add", "sub", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor")
    ]
    outputs += [getattr(m, f"logical_{name}")(more, m.greater_equal(b, a, dtype=bool)) for name in ("and", "or", "xor")]
    outputs += [getattr(m, f"reduce_{name}")(m.logical_not(equal), axis=0, shape=(1, 8)) for name in ("all", "any")]
    outputs += [getattr(m, f"reduce_{name}")(a, axis=0, shape=(1, 8)) for name in ("sum", "max", "min")]
    outputs += [
        m.arithmetic_right_shift(x, by, round=round)
        for x, by in ((a, amount), (byte, by_bits))
        for round in (True, False)
    ]
    outputs += [
        m.logical_left_shift(a, amount),
        m.logical_right_shift(byte, by_bits),
        m.clz(m.logical_right_shift(a, amount)),
    ]
    outputs += [m.intdiv(a, m.add(amount, np.ones((1, 1), I32))), m.abs(a), m.bitwise_not(short), m.select(more, a, b)]
    outputs += [m.mul(a, b, I8(0)), m.mul(a, b, I8(29)), m.mul(short, short, I8(0), dtype=I32), m.identity(a)]
    outputs += [m.negate(byte, I8(-100), I8(17)), m.negate(a, I32(0), I32(0)), m.table(byte, integers(I8, 256))]
    outputs += [m.cast(a, dtype=I8), m.cast(byte, dtype=bool), m.clamp(byte, min_val="-5 : i8", max_val="9 : i8")]
    return m, outputs


def float_program(dtype):
    m, name = Tosa(), "f32" if dtype == F32 else "f16"
    outputs = layers(m, m.feed(floats(1, 5, 4, 2, dtype=dtype)), dtype)
    x = m.feed(floats(3, 8, dtype=dtype))
    positive = m.exp(x)
    outputs += [getattr(m, op)(x) for op in ("ceil", "floor", "cos", "sin", "erf", "sigmoid", "tanh", "reciprocal")]
    outputs += [m.log(positive), m.rsqrt(positive), m.pow(positive, x), m.reduce_product(x, axis=0, shape=(1, 8))]
    outputs += [m.cast(m.feed(dtype([0.5, 1.5, -2.5, 300, -300])), dtype=I8), m.negate(x, dtype(0), dtype(0))]
    holes = m.feed(dtype([[np.nan, np.nan], [np.nan, -np.inf], [1, np.nan], [-3, 2]]).reshape(1, 4, 2, 1))
    for mode in ({"nan_mode": "PROPAGATE"}, {"nan_mode": "IGNORE"}):
        outputs += [
            m.maximum(holes, m.reverse(holes, axis=2), **mode),
            m.reduce_min(holes, axis=2, shape=(1, 4, 1, 1), **mode),
        ]
        outputs += [m.clamp(holes, min_val=f"-1.0 : {name}", max_val=f"1.5 : {name}", **mode)]
        outputs += [m.argmax(holes, axis=2, shape=(1, 4, 1), dtype=I32, **mode)]
        outputs += [m.max_pool2d(holes, kernel=[1, 2], stride=[1, 1], pad=[0] * 4, shape=(1, 4, 1, 1), **mode)]
    return m, outputs


@pytest.mark.parametrize("target", ALL_TARGETS)
def test_the_integer_profile_is_bit_exact(target):
    m, outputs = integer_program()
    assert_exact(
        m.text(*outputs), target, m.arrays, may_show_little=True, **({"profile": "int"} if target == "tosa" else {})
    )


def test_the_float_profile(target):
    m, outputs = float_program(F32)
    assert_exact(m.text(*outputs), target, m.arrays, may_show_little=True)


def test_the_float_profile_in_halves():
    m, outputs = float_program(F16)
    assert_exact(m.text(*outputs), "stablehlo", m.arrays, may_show_little=True)


def test_those_programs_hold_every_operator_of_the_two_profiles():
    used = {
        name
        for m, _ in (integer_program(), float_program(F32))
        for name in re.findall(r'"tosa\.(\w+)"', "".join(m.lines))
    }
    schema = [name.lower() for name in tosa_serializer.Op.__members__]
    of_extensions = {"unknown", "fft2d", "rfft2d", "custom", "variable", "variable_read", "variable_write"}
    assert set(schema[: schema.index("const_shape") + 1]) - used - of_extensions == {"rescale", "cond_if", "while_loop"}
    assert {f"tosa.{name}" for name in used} <= tosa_op.importers.keys()


def rescale(m, x, data, source, result):
    """Builds a rescale with any attributes that the specification allows, and an input that it allows them on."""
    unsigned = data.draw(st.sampled_from([None, "input", "output"] if I32 not in (source, result) else [None]))
    scale32, per_channel = data.draw(st.booleans()), data.draw(st.booleans())
    rounding = data.draw(st.sampled_from(["SINGLE_ROUND", "DOUBLE_ROUND"][: 1 + scale32]))
    count, random = 4 if per_channel else 1, np.random.default_rng(data.draw(st.integers(0, 99)))
    bits = (31 if scale32 else 15) + {I8: 0, I16: 8, I32: 14}[source] - {I8: 0, I16: 8, I32: 6}[result]
    multiplier = random.integers(0, 2 ** (31 if scale32 else 15), count).astype(I32 if scale32 else I16)
    zeros = [
        I8(random.integers(-128, 128))
        if dtype == I8
        else I16(-32768 * random.integers(2))
        if unsigned == end
        else dtype(0)
        for dtype, end in ((source, "input"), (result, "output"))
    ]
    flags = {"input_unsigned": unsigned == "input", "output_unsigned": unsigned == "output", "per_channel": per_channel}
    shift = (bits + random.integers(-1, 3, count)).astype(I8)
    return m.rescale(x, multiplier, shift, *zeros, dtype=result, scale32=scale32, rounding_mode=rounding, **flags)


@pytest.mark.extended
@given(st.data())
def test_rescale_is_bit_exact_in_stablehlo_and_back(tmp_path_factory, data):
    m = Tosa()
    samples = {I8: np.repeat(every(I8), 4), I16: integers(I16, 4096), I32: integers(I32, 4096) >> 10}
    feeds = {dtype: m.feed(array.reshape(-1, 4)) for dtype, array in samples.items()}
    outputs = [rescale(m, feeds[source], data, source, result) for source in feeds for result in feeds]
    assert_round_trip(m.text(*outputs), "stablehlo", "tosa", m.arrays, tmp_path_factory.mktemp("trip"))


def roundings():
    m = Tosa()
    x = m.feed(np.arange(-64, 64, dtype=I32))
    flags = {"scale32": True, "per_channel": False, "input_unsigned": False, "output_unsigned": False}
    outputs = [
        m.rescale(x, I32(2**30), I8(33), I32(0), I32(0), rounding_mode=f"{n}_ROUND", **flags)
        for n in ("SINGLE", "DOUBLE")
    ]
    return m, outputs


def test_double_rounding_differs_from_single_and_is_kept(target):
    m, outputs = roundings()
    report, results = assert_exact(m.text(*outputs), target, m.arrays, may_show_little=True)
    assert (results["output_0"] != results["output_1"]).any()
    assert ("needs_extension" in codes(report, "warning")) == (target == "tosa")


@pytest.mark.extended
def test_the_whole_integer_profile_survives_a_trip_through_stablehlo(tmp_path):
    m, outputs = integer_program()
    outputs.append(m.table(m.feed(every(I16)[::7].copy()), np.sort(integers(I16, 513)), dtype=I32))
    assert_round_trip(m.text(*outputs), "stablehlo", "tosa", m.arrays, tmp_path)


CONTROL_FLOW = """func.func @main(%n: tensor<i32>, %x: tensor<2xf32>) -> (tensor<2xf32>) {
  %zero = "tosa.const"() {values = dense<0> : tensor<i32>} : () -> tensor<i32>
  %p = "tosa.greater"(%n, %zero) : (tensor<i32>, tensor<i32>) -> tensor<i1>
  %y = "tosa.cond_if"(%p, %x) ({ ^bb0(%a: tensor<2xf32>):
    %b = "tosa.abs"(%a) : (tensor<2xf32>) -> tensor<2xf32>
    "tosa.yield"(%b) : (tensor<2xf32>) -> ()
  }, { ^bb0(%a: tensor<2xf32>):
    %b = "tosa.exp"(%a) : (tensor<2xf32>) -> tensor<2xf32>
    "tosa.yield"(%b) : (tensor<2xf32>) -> ()
  }) : (tensor<i1>, tensor<2xf32>) -> tensor<2xf32>
  %r:2 = "tosa.while_loop"(%n, %y) ({ ^bb0(%i: tensor<i32>, %a: tensor<2xf32>):
    %z = "tosa.const"() {values = dense<0> : tensor<i32>} : () -> tensor<i32>
    %g = "tosa.greater"(%i, %z) : (tensor<i32>, tensor<i32>) -> tensor<i1>
    "tosa.yield"(%g) : (tensor<i1>) -> ()
  }, { ^bb0(%i: tensor<i32>, %a: tensor<2xf32>):
    %one = "tosa.const"() {values = dense<1> : tensor<i32>} : () -> tensor<i32>
    %j = "tosa.sub"(%i, %one) : (tensor<i32>, tensor<i32>) -> tensor<i32>
    %b = "tosa.add"(%a, %a) : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
    "tosa.yield"(%j, %b) : (tensor<i32>, tensor<2xf32>) -> ()
  }) : (tensor<i32>, tensor<2xf32>) -> (tensor<i32>, tensor<2xf32>)
  return %r#1 : tensor<2xf32>
}"""
SPELLINGS = [
    ("tosa-opt",),
    ("iree-opt",),
    ("torch-mlir-opt",),
    ("torch-mlir-opt", "--mlir-print-debuginfo"),
    ("tosa-opt", "--emit-bytecode"),
    ("tosa-translate", "--serialize"),
]


@pytest.mark.extended
@pytest.mark.parametrize("spelling", SPELLINGS, ids=" ".join)
def test_each_tools_spelling_means_the_same(spelling):
    m, outputs = float_program(F32)
    report, _ = assert_exact(
        tool(spelling[0], m.text(*outputs), *spelling[1:]), "stablehlo", m.arrays, may_show_little=True
    )
    assert report.upgrades == []
    _, results = assert_exact(tool(spelling[0], CONTROL_FLOW, *spelling[1:]), "stablehlo", [I32(3), F32([-1, 2])])
    assert results["output_0"].tolist() == [8, 16]


def test_an_open_batch_dimension_and_seeded_indices():
    text = """func.func @forward(%x: tensor<?x3x2xf32>, %i: tensor<?x4xi32>) -> tensor<?x8xf32> {
      %0 = tosa.gather %x, %i : (tensor<?x3x2xf32>, tensor<?x4xi32>) -> tensor<?x4x2xf32>
      %s = tosa.const_shape {values = dense<[-1, 8]> : tensor<2xindex>} : () -> !tosa.shape<2>
      %1 = tosa.reshape %0, %s : (tensor<?x4x2xf32>, !tosa.shape<2>) -> tensor<?x8xf32>
      return %1 : tensor<?x8xf32> }"""
    report, _ = convert_source(text, "stablehlo", input_shapes={"input_0": [5, 3, 2], "input_1": [5, 4]})
    assert_verified(report)
    assert report.outputs[0].shape == [5, 8]


def test_every_op_at_fault_is_named():
    m = Tosa()
    x = m.feed(floats(2, 2))
    outputs = [m.custom(x, operator_name='"mine"'), m.abs(x, shape=(3,)), m.exp(x, base=2), m.shuffle(x)]
    report, _ = convert_source(m.text(*outputs), "stablehlo")
    assert [(found.code, found.node) for found in report.errors] == [
        ("unsupported_operator", "line 2, column 3"),
        ("invalid_node", "line 3, column 3"),
        ("unsupported_operator", "line 4, column 3"),
        ("unsupported_operator", "line 5, column 3"),
    ]
    assert '"mine"' in report.errors[0].message


def test_integer_operators_stay_whole_from_tosa_to_tosa():
    m, outputs = integer_program()
    counts = ops_in(convert_source(m.text(*outputs), "tosa", verify=False)[0], "emit")
    assert [counts[f"tosa.{name}"] for name in ("conv2d", "depthwise_conv2d", "avg_pool2d", "table")] == [1] * 4
