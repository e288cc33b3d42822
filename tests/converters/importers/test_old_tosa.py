"""TOSA from before 1.0. Expected values are worked out here, from the old specification's pseudocode."""

import flatbuffers
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.checks import codes
from tests.support.mlir import assert_exact, convert_source
from tests.support.models import floats, integers

X, WEIGHTS = integers(np.uint8, 1, 2, 2, 3), integers(np.int8, 2, 1, 1, 3)
MULTIPLIERS, SHIFTS = [1234567890, 2000000000], [39, 40]

INTEGER = f"""!q = !quant.uniform<i8:f32, 0.5:-128>
func.func @main(%x: tensor<1x2x2x3xui8>) -> (tensor<2x4xi8>, tensor<4x2xi32>, tensor<1x4x4xi32>) {{
  %0 = "tosa.rescale"(%x) {{input_zp = 100 : i32, output_zp = -28 : i32, multiplier = [1073741824 : i32], shift = [30 : i32],
    scale32 = true, double_round = false, per_channel = false}} : (tensor<1x2x2x3xui8>) -> tensor<1x2x2x3x!q>
  %w = "tosa.const"() <{{value = dense<{WEIGHTS.tolist()}> : tensor<2x1x1x3xi8>}}> : () -> tensor<2x1x1x3x!q>
  %b = "tosa.const"() <{{value = dense<[100, -200]> : tensor<2xi32>}}> : () -> tensor<2xi32>
  %1 = tosa.conv2d %0, %w, %b {{dilation = array<i64: 1, 1>, pad = array<i64: 0, 0, 0, 0>, stride = array<i64: 1, 1>,
    quantization_info = #tosa.conv_quant<input_zp = -28, weight_zp = 2>}}
    : (tensor<1x2x2x3x!q>, tensor<2x1x1x3x!q>, tensor<2xi32>) -> tensor<1x2x2x2xi32>
  %2 = tosa.rescale %1 {{input_zp = 0 : i32, output_zp = 5 : i32, multiplier = array<i32: 1234567890, 2000000000>,
    shift = array<i8: 39, 40>, scale32 = true, double_round = true, per_channel = true}}
    : (tensor<1x2x2x2xi32>) -> tensor<1x2x2x2xi8>
  %3 = tosa.negate %2 {{quantization_info = #tosa.unary_quant<input_zp = 5, output_zp = -1>}}
    : (tensor<1x2x2x2xi8>) -> tensor<1x2x2x2xi8>
  %4 = tosa.clamp %3 {{min_int = -90 : i64, max_int = 300 : i64, min_fp = 0.0 : f32, max_fp = 0.0 : f32}}
    : (tensor<1x2x2x2xi8>) -> tensor<1x2x2x2xi8>
  %5 = tosa.reshape %4 {{new_shape = array<i64: -1, 2>}} : (tensor<1x2x2x2xi8>) -> tensor<4x2xi8>
  %p = "tosa.const"() <{{value = dense<[1, 0]> : tensor<2xi32>}}> : () -> tensor<2xi32>
  %6 = tosa.transpose %5, %p : (tensor<4x2xi8>, tensor<2xi32>) -> tensor<2x4xi8>
  %m = tosa.slice %5 {{start = array<i64: 1, 0>, size = array<i64: 2, 2>}} : (tensor<4x2xi8>) -> tensor<2x2xi8>
  %7 = tosa.fully_connected %5, %m, %b {{quantization_info = #tosa.conv_quant<input_zp = -1, weight_zp = 0>}}
    : (tensor<4x2xi8>, tensor<2x2xi8>, tensor<2xi32>) -> tensor<4x2xi32>
  %8 = tosa.mul %7, %b {{shift = 3 : i8}} : (tensor<4x2xi32>, tensor<2xi32>) -> tensor<4x2xi32>
  %l = tosa.reshape %5 {{new_shape = array<i64: 1, 4, 2>}} : (tensor<4x2xi8>) -> tensor<1x4x2xi8>
  %r = tosa.reshape %6 {{new_shape = array<i64: 1, 2, 4>}} : (tensor<2x4xi8>) -> tensor<1x2x4xi8>
  %9 = tosa.matmul %l, %r {{a_zp = 3 : i32, b_zp = -4 : i32}} : (tensor<1x4x2xi8>, tensor<1x2x4xi8>) -> tensor<1x4x4xi32>
  return %6, %8, %9 : tensor<2x4xi8>, tensor<4x2xi32>, tensor<1x4x4xi32>
}}"""  # noqa: E501


def requantized_layer(centered):
    sums = centered.reshape(4, 3) @ (WEIGHTS.reshape(2, 3).T.astype(int) - 2) + [100, -200]
    rounding = (1 << (np.array(SHIFTS) - 1)) + np.where(sums >= 0, 1 << 30, -(1 << 30))
    return np.clip(((sums * MULTIPLIERS + rounding) >> SHIFTS) + 5, -128, 127)


@pytest.mark.parametrize("target", ["tosa", "stablehlo"])
def test_an_integer_module_is_upgraded_and_each_change_listed(target):
    report, results = assert_exact(INTEGER, target, [X])
    rows = np.clip(4 - requantized_layer(X.astype(int) - 100), -90, 127)
    dense = ((rows + 1) @ rows[1:3].T + [100, -200]) * [100, -200]
    np.testing.assert_equal(list(results.values()), [rows.T, (dense + 4) >> 3, [(rows - 3) @ (rows.T + 4)]])
    changes = {(change.op.removeprefix("tosa."), change.change) for change in report.upgrades}
    moved = "rescale.multiplier rescale.shift rescale.input_zp rescale.output_zp negate.input1_zp negate.output_zp"
    moved += (
        " conv2d.input_zp conv2d.weight_zp matmul.a_zp matmul.b_zp mul.shift reshape.new_shape slice.start slice.size"
    )
    assert changes >= {(name.split(".")[0], f"{name.split('.')[1]} became an operand") for name in moved.split()}
    assert changes >= {
        ("rescale", "double_round became rounding_mode = DOUBLE_ROUND"),
        ("const", "value became values"),
        ("transpose", "perms became an attribute"),
    }
    assert report.upgrades[0].node == "line 3, column 3" and codes(report, "info") == ["upgraded"]
    assert "as upgraded to 1.0" in report.verification.reference


FLOAT = """func.func @main(%x: tensor<1x2x2x1xf32>, %p: tensor<i1>) -> (tensor<1x5x4x1xf32>, tensor<1x1x1x1xf32>) {
  %pads = "tosa.const"() {value = dense<[[0, 0], [1, 0], [0, 0], [0, 0]]> : tensor<4x2xi32>} : () -> tensor<4x2xi32>
  %fill = "tosa.const"() {value = dense<0xFF800000> : tensor<f32>} : () -> tensor<f32>
  %0 = tosa.resize %x {mode = "NEAREST_NEIGHBOR", scale = array<i64: 4, 2, 1, 1>, offset = array<i64: -1, 0>,
    border = array<i64: 1, 0>} : (tensor<1x2x2x1xf32>) -> tensor<1x4x2x1xf32>
  %1 = tosa.tile %0 {multiples = array<i64: 1, 1, 2, 1>} : (tensor<1x4x2x1xf32>) -> tensor<1x4x4x1xf32>
  %2 = tosa.pad %1, %pads, %fill : (tensor<1x4x4x1xf32>, tensor<4x2xi32>, tensor<f32>) -> tensor<1x5x4x1xf32>
  %3 = tosa.clamp %2 {min_int = 0 : i64, max_int = 0 : i64, min_fp = -9.0 : f32, max_fp = 3.40282347E+38 : f32}
    : (tensor<1x5x4x1xf32>) -> tensor<1x5x4x1xf32>
  %4 = tosa.cond_if %p -> (tensor<1x1x1x1xf32>) {
    %5 = tosa.avg_pool2d %x {kernel = [2, 2], stride = [1, 1], pad = [0, 0, 0, 0]}
      : (tensor<1x2x2x1xf32>) -> tensor<1x1x1x1xf32>
    tosa.yield %5 : tensor<1x1x1x1xf32>
  } else {
    %5 = tosa.reduce_prod %x {axis = 1 : i64} : (tensor<1x2x2x1xf32>) -> tensor<1x1x2x1xf32>
    %6 = tosa.reduce_prod %5 {axis = 2 : i64} : (tensor<1x1x2x1xf32>) -> tensor<1x1x1x1xf32>
    tosa.yield %6 : tensor<1x1x1x1xf32>
  }
  return %3, %4 : tensor<1x5x4x1xf32>, tensor<1x1x1x1xf32>
}"""


@pytest.mark.parametrize("first_branch", [True, False])
def test_a_float_module(first_branch):
    _, results = assert_exact(FLOAT, "tosa", [x := floats(1, 2, 2, 1), np.bool_(first_branch)])
    padded = np.pad(np.tile(x.repeat(2, 1), (1, 1, 2, 1)), [(0, 0), (1, 0), (0, 0), (0, 0)], constant_values=-9)
    np.testing.assert_equal(results["output_0"], padded)
    np.testing.assert_allclose(results["output_1"].item(), x.mean() if first_branch else x.prod(), rtol=1e-5)


def written(builder, value):
    """A tuple is a table of its fields, in the order of the schema."""
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    offsets = [None if isinstance(part, int) else written(builder, part) for part in value]
    if isinstance(value, list):
        builder.StartVector(4, len(value), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    builder.StartObject(len(value))
    for slot, (part, offset) in enumerate(zip(value, offsets, strict=True)):
        builder.PrependInt32Slot(slot, part, None) if offset is None else builder.PrependUOffsetTRelativeSlot(
            slot, offset, 0
        )
    return builder.EndObject()


def old_flatbuffer(minor=80):
    ints, int8, int32 = np.int32, 4, 6
    tensors = [
        ("input_0", ints([1, 2, 2, 3]), int8),
        ("w", ints([2, 1, 1, 3]), int8, WEIGHTS.reshape(-1).view(np.uint8)),
        ("b", ints([2]), int32, ints([100, -200]).view(np.uint8)),
        ("sums", ints([1, 2, 2, 2]), int32),
        ("y", ints([1, 2, 2, 2]), int8),
    ]
    operators = [  # Out of order, as a serializer may leave them.
        (63, 11, (0, 5, ints(MULTIPLIERS), ints(SHIFTS), 1, 1, 1), ["sums"], ["y"]),
        (3, 2, (ints([0] * 4), ints([1, 1]), ints([1, 1]), -28, 2), ["input_0", "w", "b"], ["sums"]),
        *((64, 0, (), [], [name]) for name in "wb"),
    ]
    builder = flatbuffers.Builder()
    graph = ((0, minor, 0), [("main", [("main", operators, tensors, ["input_0"], ["y"])])])
    builder.Finish(written(builder, graph), b"TOSA")
    return bytes(builder.Output())


def test_a_flatbuffer_of_0_80():
    report, results = assert_exact(old_flatbuffer(), "tosa", [X.view(np.int8)])
    np.testing.assert_equal(results["y"].reshape(4, 2), requantized_layer(X.view(np.int8).astype(int) + 28))
    assert {change.node for change in report.upgrades} == {"w", "b", "sums", "y"}
    assert "0.60" in convert_source(old_flatbuffer(60), "tosa")[0].errors[0].message


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(8, len(old_flatbuffer()) - 1), st.integers(0, 255)), min_size=1, max_size=3))
def test_damaged_flatbuffers_never_cause_an_internal_error(changes):
    data = bytearray(old_flatbuffer())
    for place, byte in changes:
        data[place] = byte
    assert "internal_error" not in codes(convert_source(bytes(data), "tosa", verify=False)[0])
