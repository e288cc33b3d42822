import contextlib
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from converters.formats.mlir.attributes import AttributeParser
from converters.formats.mlir.parser import parse_module
from converters.formats.mlir.scanner import MlirSyntaxError
from tests.converters.importers.test_old_tosa import FLOAT, INTEGER
from tests.converters.importers.test_tosa_source import CONTROL_FLOW
from tests.support.checks import codes
from tests.support.mlir import convert_source

NEWEST = """#here = loc("net.py":3:1)
module @m attributes {a.b = "c"} { func.func public @main(%x: tensor<2xf32> {tosa.tensor_name = "in"} loc(#here))
    -> (tensor<2xf32> {tosa.tensor_name = "out"}) {
  %0 = tosa.const values(dense_resource<w>  : tensor<2xf32>) : () -> tensor<2xf32>
  %1 = tosa.maximum %x, %0 nan_mode<IGNORE> : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32> loc(#later)
  return %1 : tensor<2xf32> } }
#later = loc("top\\22"(#here))
{-# dialect_resources: { builtin: { w: "0x040000000000803F00000040" } } #-}"""
SAMPLES = [NEWEST, FLOAT, INTEGER, CONTROL_FLOW]
TOKENS = sorted({token for text in SAMPLES for token in re.findall(r"[\w.]+|\S", text)} | {"-1", "9" * 30, "", "\0"})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("dense<[[1, -2], [255, 4]]> : tensor<2x2xi8>", np.int8([[1, -2], [-1, 4]])),
        ("dense<18446744073709551615> : tensor<2xui64>", np.uint64([2**64 - 1] * 2)),
        ("dense<[0x7C00, -0.0, 1.5e+00]> : tensor<3xf16>", np.float16([np.inf, -0.0, 1.5])),
        ('dense<"0x05"> : tensor<3xi1>', np.array([True, False, True])),
        ('dense<"0x010001"> : tensor<3xi1>', np.array([True, False, True])),
        ('dense<"0x0000803F"> : tensor<2xf32>', np.float32([1, 1])),
        ("dense<> : tensor<0x3xi32>", np.empty((0, 3), np.int32)),
        ("0xFF800000 : f32", -np.inf),
        ("array<i1: true, false>", [True, False]),
        ("array<i64>", []),
        ('"a\\0Ab\\"\\\\\\C3\\A9"', 'a\nb"\\é'),
        ("#stablehlo<comparison_direction LT>", "LT"),
        (
            "#stablehlo.gather<offset_dims = [0, 2], index_vector_dim = 1>",
            {"offset_dims": [0, 2], "index_vector_dim": 1},
        ),
        ("#stablehlo.conv<[b, f]x[i, o]->[b, f]>", "[b, f]x[i, o]->[b, f]"),
    ],
)
def test_attributes(text, expected):
    actual = AttributeParser(text.encode()).attribute()
    np.testing.assert_equal(actual, expected)
    assert getattr(actual, "dtype", None) == getattr(expected, "dtype", None)


def test_resources_and_locations_are_resolved_after_their_use():
    constant, maximum, _ = parse_module(NEWEST.encode())["main"].body.operations
    assert (constant.attributes["values"].tolist(), constant.location) == ([1, 2], "line 4, column 3")
    assert (maximum.attributes, maximum.location) == ({"nan_mode": "IGNORE"}, 'top" at net.py:3:1')


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("%x, %0 nan", "%x %0 nan", "Line 5, column 24: expected `:`, but found `%0 nan_mode<IGNORE> `."),
        ("dense_resource<w> ", "dense<[1.0, 2.0, 3.0]>", "Line 4, column 64: the constant before this is malformed"),
        ("} } #-}", "", "Line 8, column 69: expected `}`, but the file ends."),
        ('"c"', "[" * 500, "nests more than"),
    ],
)
def test_syntax_errors_have_their_line_and_column(old, new, message):
    (found,) = convert_source(NEWEST.replace(old, new), "tosa")[0].errors
    assert found.code == "syntax_error" and message in found.message


def test_weights_that_were_left_out():
    (found,) = convert_source(NEWEST.replace("resource<w>", "resource<__elided__>"), "tosa")[0].errors
    assert (found.node, "left out" in found.message) == ("line 4, column 3", True)


@settings(max_examples=600)
@given(
    st.sampled_from(SAMPLES),
    st.lists(st.tuples(st.integers(0, 10**6), st.sampled_from(TOKENS)), min_size=1, max_size=2),
)
def test_mutated_modules_never_cause_an_internal_error(sample, changes):
    parts = re.findall(r"[\w.]+|\s+|\S", sample)
    for place, token in changes:
        parts[place * 7919 % len(parts)] = token
    report, _ = convert_source("".join(parts), "tosa", verify=False)
    assert "internal_error" not in codes(report), report.errors


@settings(max_examples=1000)
@given(st.lists(st.sampled_from(TOKENS) | st.text(max_size=2), max_size=25))
def test_noise_is_a_syntax_error_or_a_module(tokens):
    with contextlib.suppress(MlirSyntaxError):
        assert isinstance(parse_module(" ".join(tokens).encode()), dict)
