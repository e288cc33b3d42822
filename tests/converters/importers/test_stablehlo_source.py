"""StableHLO as a source. Programs are written in JAX, and expected values are JAX's own."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import converters
from converters.engines import tosa
from converters.engines.isolation import EngineError
from tests.support.checks import assert_same, assert_verified, codes
from tests.support.mlir import assert_exact, assert_like_jax, convert_source, exported, numbered, ops_in
from tests.support.models import Net, floats, integers
from tests.support.quantized import grid, quantized_copy

SPECIAL = np.float32([np.nan, -np.inf, -2.5, -1, -0.5, -0.0, 0, 0.5, 1, 1.5, 3, np.inf])
some = settings(max_examples=settings().max_examples * 3 // 5)


def layer(x, unused, w):
    return jnp.tanh(x @ w), {"peak": x.max()}


def test_every_serialization_is_recognised_by_content():
    arrays = [floats(2, 3), floats(1), floats(3, 4)]
    export, lowered = (
        exported(layer, *arrays, platforms=["tpu", "cpu"]),
        jax.jit(layer, keep_unused=True).lower(*arrays),
    )
    module, expected = lowered.compiler_ir(), jax.tree.leaves(layer(*arrays))
    portable = exported(lambda x, unused, w: layer(x + 0 * unused, unused, w), *arrays).mlir_module_serialized
    bytecode = jax.interpreters.mlir.module_to_bytecode(module)
    generic = "// A licence.\n" * 50 + module.operation.get_asm(print_generic_op_form=True)
    unnamed, named = ["input_0", "input_1", "input_2"], ["x", "unused", "w"]
    sources = {bytes(export.serialize()): ["x", "input_1", "w"], lowered.as_text(): unnamed, generic: unnamed}
    for source, names in (sources | {bytecode: named, portable: named}).items():
        report, actual = convert_source(source, "tosa", arrays)
        assert_verified(report)
        assert [x.name for x in report.inputs] == names
        assert_same(actual, dict(zip(["output_0", "result[1]['peak']"], map(np.asarray, expected), strict=True)))


def test_arguments_in_classes_that_only_the_exporter_had():
    batch = collections.namedtuple("Batch", "x y")
    jax.export.register_namedtuple_serialization(batch, serialized_name="elsewhere.Batch")
    export = exported(lambda b: {"total": b.x + b.y}, batch(floats(3), floats(3)), platforms=["tpu"])
    report, actual = convert_source(bytes(export.serialize()), "stablehlo", [floats(3), floats(3, seed=1)])
    assert_verified(report)
    assert_same(actual, {"total": floats(3) + floats(3, seed=1)})


def test_symbolic_dimensions_are_bound_by_the_usual_options():
    batch, length = jax.export.symbolic_shape("batch, length")
    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((batch, length), (2 * batch, length + 1))]
    export = exported(lambda x, y: jnp.cumsum(x, 1) + y.reshape(2, -1, y.shape[1]).mean(0)[:, 1:], *shapes)
    source = bytes(export.serialize())
    report, _ = convert_source(source, "tosa", dims={"batch": 3, "length": 5})
    assert_verified(report)
    assert [x.shape for x in (*report.inputs, *report.outputs)] == [[3, 5], [6, 6], [3, 5]]
    report, _ = convert_source(source, "tosa")
    assert codes(report) == ["unbound_dimension"] and "--dim length=N (" in report.errors[0].hint
    report, _ = convert_source(source, "tosa", input_shapes={"x": [3, 5], "y": [4, 6]})
    assert codes(report) == ["invalid_option"] and "2*batch" in report.errors[0].message
    report, _ = convert_source(export.mlir_module(), "tosa", input_shapes={"input_0": [1, 2], "input_1": [2, 3]})
    assert_verified(report)


def test_a_syntax_error_has_its_line_and_column():
    text = "func.func @main(%a: tensor<2xf32>) -> tensor<2xf32> {\n  %0 = stablehlo.add %a %a : tensor<2xf32>\n}"
    (found,) = convert_source(text, "tosa")[0].errors
    assert (found.code, found.message) == ("syntax_error", "Line 2, column 24: expected ','.")


def test_every_op_at_fault_is_named_with_its_location():
    text = """func.func @main(%a: tensor<2x2xf32>) -> tensor<2x2xf32> {
      %0 = stablehlo.custom_call @my_kernel(%a) : (tensor<2x2xf32>) -> tensor<2x2xf32>
      %1 = stablehlo.cholesky %0 : tensor<2x2xf32> loc("solve"("/home/me/net.py":12:4))
      %2 = stablehlo.convert %1 : (tensor<2x2xf32>) -> tensor<2x2xf8E5M2>
      %3 = stablehlo.convert %2 : (tensor<2x2xf8E5M2>) -> tensor<2x2xf32>
      return %3 : tensor<2x2xf32>
    }"""
    errors = convert_source(text, "stablehlo")[0].errors
    assert [(x.code, x.node, x.op) for x in errors] == [
        ("unsupported_operator", "line 2, column 12", "stablehlo.custom_call"),
        ("unsupported_operator", "solve at net.py:12:4", "stablehlo.cholesky"),
        ("unsupported_type", "line 4, column 12", "stablehlo.convert"),
    ]
    assert '"my_kernel"' in errors[0].message


@pytest.mark.parametrize(
    ("source", "code", "words"),
    [
        ("func.func @f(%a: !torch.vtensor) {\n %0 = torch.aten.relu %a\n}", "unsupported_format", "dialect torch"),
        ("module {}", "invalid_model", "no function `main`"),
        ("func.func @main(%a: tensor<2xcomplex<f32>>) { return }", "unsupported_type", "complex"),
        ("func.func @main() { return }", "invalid_model", "returns nothing"),
        ("func.func @main() { call @main() : () -> ()\n return }", "invalid_model", "nest"),
        (b"ML\xefR\rStableHLO_v9.0.0\x00\x01vhlo", "invalid_model", "newer"),
    ],
)  # fmt: skip
def test_modules_that_cannot_be_converted(source, code, words):
    (found,) = convert_source(source, "tosa")[0].errors
    assert found.code == code and words in str(found)


def test_errors_never_quote_a_file_that_a_location_names(tmp_path):
    (secret := tmp_path / "secret").write_text("an error: hunter2\n")
    refined = f"""func.func @main(%a: tensor<?xf32>) -> tensor<?xf32> {{
      %no = stablehlo.constant dense<false> : tensor<i1>
      stablehlo.custom_call @shape_assertion(%no) {{error_message = "too short", has_side_effect = true}}
        : (tensor<i1>) -> () loc("{secret}":1:1)
      return %a : tensor<?xf32> }}"""
    serialized = f"""func.func @main(%a: tensor<2xi64>) -> tensor<2xi64> {{
      %0 = tosa.ceil %a : (tensor<2xi64>) -> tensor<3xi64> loc("{secret}":1:1)
      return %0 : tensor<3xi64> }}"""
    report, _ = convert_source(refined, "tosa", input_shapes={"input_0": [1]})
    assert "too short" in report.errors[0].message
    assert "hunter2" not in report.to_json()
    (tmp_path / "model.mlir").write_text(serialized)
    with pytest.raises(EngineError) as failure:
        tosa.serialize(tmp_path / "model.mlir", tmp_path / "model.tosa")
    assert "hunter2" not in str(failure.value)


@pytest.mark.extended
def test_a_float_export_is_quantized():
    def network(x):
        hidden = jax.nn.gelu(x @ (floats(16, 32) / 4) + floats(32))
        return jax.nn.softmax(jax.nn.standardize(hidden) @ (floats(32, 5) / 6))

    x = floats(40, 16)
    source = bytes(exported(network, x).serialize())
    report, actual = convert_source(source, "tosa", [x], quantize="w8a16", profile="int")
    assert report.verification.status == "passed"
    np.testing.assert_allclose(*actual.values(), network(x), atol=0.01)


def test_a_convolution_of_int32_reaches_tosa():
    arrays = [integers(np.int32, *shape) % 50 for shape in ((1, 2, 4, 5), (3, 2, 2, 3))]
    assert_like_jax(lambda x, w: lax.conv(x, w, (1, 2), "SAME"), arrays, "tosa")


@pytest.mark.extended
def test_loops_and_branches(target):
    def program(x, steps, branch):
        def collatz(state):
            n, count = state
            return lax.select(n % 2 == 0, n // 2, 3 * n + 1), count + 1

        def cell(h, row):
            h = jnp.tanh(h @ floats(6, 6) / 3 + row * jnp.sin(x[0]))
            return h, h.sum()

        def outer(i, pair):  # The two trade places, and the inner loop's length varies.
            return pair[1], lax.fori_loop(0, i, lambda j, y: y * 0.9 + j, pair[0])

        never_ends = lambda y: lax.while_loop(lambda z: z[0] < z[0] + 1e30, lambda z: z * 1.0 - z / 2, y)  # noqa: E731
        return (
            lax.while_loop(lambda state: state[0] != 1, collatz, (steps, 0))[1],
            lax.scan(cell, jnp.zeros(6), x),
            lax.fori_loop(0, steps - 2, outer, (x[0], x[1])),
            lax.fori_loop(0, steps - 6, lambda _, y: y + 1, x[2]),
            lax.switch(branch, [never_ends, jnp.cos, jnp.abs], x[3]),
        )

    report = assert_like_jax(program, [floats(5, 6), np.int32(6), np.int32(1)], target, may_show_little=True)
    assert ("needs_extension" in codes(report, "warning")) == (target == "tosa")


def test_a_loop_of_known_length_needs_no_tosa_extension():
    report = assert_like_jax(lambda x: lax.scan(lambda h, row: (h * row + 1, h), x[0], x), [floats(7, 3)], "tosa")
    assert report.diagnostics == [] and "while" in ops_in(report) and "while" not in ops_in(report, "legalize")


def test_indexing(target):
    def program(x, rows, start):
        updates, wild = x[:4] * 2, rows * 3 - 4
        return (
            *(getattr(x.at[rows], how)(updates) for how in ("add", "max", "multiply")),
            x.at[wild[:3], 1:3].set(updates[:3, :2], mode="drop"),
            x.at[rows].apply(jnp.sin),
            x.at[wild].get(mode="clip"),
            jnp.take_along_axis(x, rows[None].repeat(5, 0), 1),
            lax.dynamic_slice(x, (start, -start), (2, 3)),
            lax.dynamic_update_slice(x, updates[:2, :3], (start + 7, start)),
        )

    assert_like_jax(program, [floats(5, 6), np.int32([3, 0, 2, 3]), np.int32(1)], target)


def test_a_large_scatter_on_tosa_needs_no_huge_mask():
    arrays = [floats(3000, 2), integers(np.int32, 1500) % 3100 - 50, floats(1500, 2)]
    assert_like_jax(lambda x, rows, updates: x.at[jnp.abs(rows)].add(updates), arrays, "tosa")


def test_sorting_and_extremes(target):
    def program(x, keys):
        return (
            jnp.sort(x),
            jnp.argsort(x),
            lax.sort((keys, x), num_keys=2),
            jnp.argmax(x),
            jnp.argmin(x[1:]),
            lax.top_k(x, 7),
        )

    report = assert_like_jax(program, [SPECIAL[[7, 0, 11, 5, 6, 2, 1, 7]], np.int32([1, 0, 1, 0, 0, 2, 1, 1])], target)
    assert (ops_in(report)["argmax"], "while" in ops_in(report)) == (2, False)


def test_a_sort_by_any_comparison(target):
    text = """func.func @main(%a: tensor<2x7xi32>) -> tensor<2x7xi32> {
      %0 = "stablehlo.sort"(%a) ({ ^bb0(%x: tensor<i32>, %y: tensor<i32>):
        %p = stablehlo.abs %x : tensor<i32>
        %q = stablehlo.abs %y : tensor<i32>
        %r = stablehlo.compare GT, %p, %q : (tensor<i32>, tensor<i32>) -> tensor<i1>
        stablehlo.return %r : tensor<i1>
      }) {dimension = 1 : i64, is_stable = true} : (tensor<2x7xi32>) -> tensor<2x7xi32>
      return %0 : tensor<2x7xi32> }"""
    x = integers(np.int32, 2, 7) % 7 - 3
    assert assert_exact(text, target, [x])[1]["output_0"].tolist() == [sorted(row, key=lambda n: -abs(n)) for row in x]


def test_integer_corners(target):
    def program(a, b, small):
        shifts = (f(a, b) for f in (lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic))
        wide = lax.bitcast_convert_type(small.reshape(2, 4), jnp.int32)
        return lax.div(a, b), lax.rem(a, b), *shifts, lax.clz(a), lax.population_count(small), small * small, wide

    a, b = np.int32([7, -7, -(2**31), 5, 0, -1, 1, 9]), np.int32([0, 2, -1, 32, 3, 31, -3, 1])
    assert_like_jax(program, [a, b, integers(np.int8, 8)], target)


def test_special_functions_and_special_values(target):
    def program(x, y):
        exact = (jnp.arctan2(x[:, None], x), jnp.cbrt(x), lax.round(x), jnp.sign(x), jnp.isfinite(x), lax.erf(x))
        return (
            *exact,
            lax.erf_inv(y),
            lax.lgamma(y + 1.1),
            jnp.arcsin(y),
            jnp.sinh(y),
            jnp.tan(y),
            jax.nn.gelu(y, False),
        )

    assert_like_jax(program, [SPECIAL, np.linspace(-0.95, 0.95, 9, dtype=np.float32)], target, 1e-4)


def test_int32_that_wraps_on_tosa_names_the_node():
    report, _ = convert_source(bytes(exported(lambda x: x + x, x := np.int32([2**30 + 1])).serialize()), "tosa", [x])
    assert [(found.code, found.op) for found in report.errors] == [("unrepresentable_value", "stablehlo.add")]


def test_gradients_of_pools_and_convolutions(target):
    def loss(x, w):
        y = lax.conv(x, w, (2, 1), "SAME")
        return (lax.reduce_window(y, -jnp.inf, lax.max, (1, 1, 2, 3), (1, 1, 1, 2), "SAME") ** 2).sum()

    assert_like_jax(jax.grad(loss, (0, 1)), [floats(2, 3, 6, 5), floats(4, 3, 3, 2)], target, 2e-4)


@pytest.mark.extended
@some
@given(st.data())
def test_convolution_with_any_dimension_numbers(data):
    rank, grouped = data.draw(st.integers(0, 2)), data.draw(st.sampled_from(["none", "feature", "batch"]))
    space = "HW"[:rank]
    layouts = ["".join(data.draw(st.permutations(ends + space))) for ends in ("NC", "OI", "NC")]
    sizes = [{"N": 2, "C": 4, "H": 5, "W": 6}, {"O": 6, "I": 2 if grouped == "feature" else 4, "H": 2, "W": 3}]
    strides, spread, dilations = (data.draw(st.tuples(*[st.integers(1, 2)] * rank)) for _ in range(3))
    pads = data.draw(st.tuples(*[st.tuples(st.integers(-1, 3), st.integers(0, 2))] * rank))
    groups = (2 if grouped == "feature" else 1), (2 if grouped == "batch" else 1)
    arrays = [floats(*(size[letter] for letter in layout)) for size, layout in zip(sizes, layouts, strict=False)]
    assert_like_jax(
        lambda x, w: lax.conv_general_dilated(x, w, strides, pads, spread, dilations, tuple(layouts), *groups),
        arrays,
        "tosa",
    )


@pytest.mark.extended
@some
@given(st.permutations("abcde"), st.permutations("abdfg"), st.integers(2, 5), st.sampled_from([np.float32, np.int8]))
def test_general_products(left, right, count, dtype):
    left, sizes = left[:count], dict(zip("abcdefg", (2, 3, 4, 2, 1, 3, 2), strict=True))
    batch, summed = ([letter for letter in letters if letter in left] for letters in ("a", "bd"))
    numbers = tuple(tuple(tuple(map(side.index, group)) for side in (left, right)) for group in (summed, batch))
    arrays = [(floats(*map(sizes.get, side)) * 20).astype(dtype) for side in (left, right)]
    wide = np.int32 if dtype == np.int8 else dtype
    assert_like_jax(lambda a, b: lax.dot_general(a, b, numbers, preferred_element_type=wide), arrays, "stablehlo", 1e-3)


@some
@given(st.data(), st.sampled_from([(lax.add, 0.0), (lax.max, -np.inf), (lax.min, np.inf), (jnp.logaddexp, -np.inf)]))
def test_reduce_window(data, reduction):
    sizes, strides, spread, dilations = (data.draw(st.tuples(*[st.integers(1, 2)] * 3)) for _ in range(4))
    pads = data.draw(st.tuples(*[st.tuples(st.integers(0, 2), st.integers(0, 1))] * 3))
    combine, initial = reduction
    window = sizes, strides, pads, spread, dilations
    assert_like_jax(
        lambda x: lax.reduce_window(x, np.float32(initial), combine, *window),
        [floats(3, 4, 5)],
        "tosa",
        may_show_little=True,
    )


@pytest.mark.extended
@some
@given(st.data())
def test_gather_and_scatter_with_any_dimension_numbers(data):
    shape = (4, 3, 5)
    sizes = tuple(data.draw(st.integers(1, size)) for size in shape)
    collapsed = tuple(axis for axis, size in enumerate(sizes) if size == 1 and data.draw(st.booleans()))
    mapped = tuple(data.draw(st.permutations(range(3)))[: data.draw(st.integers(1, 3))])
    offsets = tuple(sorted(data.draw(st.permutations(range(5 - len(collapsed))))[2:]))
    indices = integers(np.int32, 2, 3, len(mapped), seed=data.draw(st.integers(0, 9))) % 5 - 1

    def program(x, indices):
        taken = lax.gather(x, indices, lax.GatherDimensionNumbers(offsets, collapsed, mapped), sizes, mode="clip")
        return taken, lax.scatter_add(x, indices, taken, lax.ScatterDimensionNumbers(offsets, collapsed, mapped))

    assert_like_jax(jax.vmap(program), [floats(2, *shape), np.stack([indices, indices[::-1]])], "tosa")


def test_layer_norm_and_softmax_from_jax_get_their_adreno_kernels():
    def program(x):
        centered = x - x.mean(-1, keepdims=True)
        return jax.nn.softmax(centered * lax.rsqrt((centered**2).mean(-1, keepdims=True) + 1e-5))

    assert [x.kernel for x in assert_like_jax(program, [floats(3, 40)], "adreno").kernels] == ["layer_norm", "softmax"]


QUANTIZED = """!x = tensor<4x8x!quant.uniform<i8:f32, 0.05:-3>>
!w = tensor<8x3x!quant.uniform<i8<-127:127>:f32:1, {0.01, 0.02, 0.005}>>
!sums = tensor<4x3x!quant.uniform<i32:f32:1, {5.0e-4, 1.0e-3, 2.5e-4}>>
!y = tensor<4x3x!quant.uniform<u8:f32, 0.125:120>>
func.func @main(%x: !x) -> !y {
  %w = stablehlo.constant() {value = dense<WEIGHTS> : tensor<8x3xi8>} : () -> !w
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!x, !w) -> !sums
  %1 = stablehlo.uniform_quantize %0 : (!sums) -> !y
  return %1 : !y
}"""


def test_quantized_types_become_rescale_on_tosa():
    x, w = integers(np.int8, 4, 8), np.maximum(integers(np.int8, 8, 3), -127)
    report, actual = convert_source(QUANTIZED.replace("WEIGHTS", str(w.tolist())), "tosa", [x], profile="int")
    assert_verified(report)
    expected = np.clip(np.rint((x + 3.0) * 0.05 @ (w * [0.01, 0.02, 0.005]) / 0.125 + 120), 0, 255)
    assert np.abs(actual["output_0"] - expected).max() <= 1
    assert ops_in(report, "emit")["tosa.rescale"] == 2  # The second makes the result unsigned.


@pytest.mark.extended
def test_a_network_with_quantized_types_comes_back(depthwise_network, tmp_path):
    model = quantized_copy(depthwise_network, (1, 3, 96, 96), "qdq-int8")
    assert_verified(converters.convert(model, "stablehlo", tmp_path, quantized_types=True))
    report = converters.convert(tmp_path / "model.stablehlo.mlirbc", "tosa", tmp_path / "tosa")
    assert_verified(report)
    assert [x.name for x in (*report.inputs, *report.outputs)] == ["image", "logits"]
    assert [entry.route for entry in report.quantized_ops if entry.node.startswith("conv")] == ["integer"] * 22


def test_names_and_weights_in_resources_survive(tmp_path):
    net = Net()
    model = net.save(tmp_path / "m.onnx", net.Relu(net.feed(floats(2), 'a "b"\n'), outputs=["result"]))
    assert_verified(converters.convert(model, "stablehlo", tmp_path))
    report = converters.convert(tmp_path / "model.stablehlo.mlir", "tosa", tmp_path / "next")
    assert [x.name for x in (*report.inputs, *report.outputs)] == ['a "b"\n', "result"]

    text = """func.func @main(%a: tensor<2xf32>) -> tensor<2xf32> {
      %w = stablehlo.constant dense_resource<w> : tensor<2xf32>
      %0 = stablehlo.add %a, %w : tensor<2xf32>
      return %0 : tensor<2xf32> }
    {-# dialect_resources: { builtin: { w: "0x040000000000803F00000040" } } #-}"""
    report, actual = convert_source(text, "tosa", [floats(2)])
    assert_verified(report)
    assert_same(actual, numbered("output", [floats(2) + np.float32([1, 2])]))


def test_a_quantized_tanh_is_as_clean_as_from_onnx(tmp_path):
    net = Net()
    real = net.DequantizeLinear(net.QuantizeLinear(net.input("x", [256]), *grid(0.03, 5)), *grid(0.03, 5))
    y = net.DequantizeLinear(net.QuantizeLinear(net.Tanh(real), *grid(1 / 128, 0)), *grid(1 / 128, 0))
    model = net.save(tmp_path / "m.onnx", y)
    assert_verified(converters.convert(model, "stablehlo", tmp_path, quantized_types=True))
    for source in (model, tmp_path / "model.stablehlo.mlir"):
        assert_verified(report := converters.convert(source, "hexagon", tmp_path / "hexagon"))
        assert "scalar_float" not in codes(report, "warning")


def test_bfloat16_is_computed_in_float32_and_rounded_at_the_casts(target):
    weights = floats(40, 8, seed=1).astype(jnp.bfloat16)

    def predict(x):
        return jnp.tanh(x.astype(jnp.bfloat16) @ weights * 0.125).astype(jnp.float32)

    x = floats(3, 40)
    report, actual = convert_source(bytes(exported(predict, x).serialize()), target, [x])
    assert_verified(report)
    expected = np.tanh(x.astype(jnp.bfloat16).astype("float32") @ weights.astype("float32") / 8)
    np.testing.assert_allclose(actual["output_0"], expected, atol=1e-5)
    np.testing.assert_allclose(actual["output_0"], predict(jnp.asarray(x)), atol=2**-6)
    assert "narrowed_type" in codes(report, "warning")


def test_a_module_keeps_its_bfloat16_interface():
    x = floats(3, 4).astype(jnp.bfloat16)
    report, actual = convert_source(bytes(exported(lambda x: jnp.maximum(x * 3, -jnp.inf), x).serialize()), "tosa", [x])
    assert_verified(report)
    assert actual["output_0"].dtype == x.dtype
    np.testing.assert_array_equal(actual["output_0"], x * jnp.bfloat16(3))
