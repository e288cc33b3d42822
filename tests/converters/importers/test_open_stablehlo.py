"""StableHLO and TOSA modules whose dimensions stay open. Expected values are JAX's and NumPy's, at several sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import converters
from converters.diagnostics import ConversionError
from converters.importers.formats import open_source
from tests.support.checks import assert_same, assert_verified, codes
from tests.support.marks import extended
from tests.support.mlir import convert_source, exported, numbered
from tests.support.models import floats, integers


def polymorphic(function, *shapes, dtypes=(), **options):
    scope = jax.export.SymbolicScope(**options)
    types = [*dtypes, *[np.float32] * len(shapes)]
    specs = [
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(x, scope=scope), t) for x, t in zip(shapes, types, strict=False)
    ]
    return exported(function, *specs)


def assert_like_jax_at(samples, function, source, folder, target="tosa", **options):
    (model := folder / "model").write_bytes(source.encode() if isinstance(source, str) else bytes(source.serialize()))
    report = converters.convert(model, target, folder / "out", diagnose_seconds=0, **options)
    assert_verified(report)
    assert "pinned_dimension" not in codes(report, "warning")
    for arrays in samples:
        expected = numbered("output", jax.tree.leaves(jax.jit(function)(*arrays)))
        feeds = {one.name: x for one, x in zip(report.inputs, arrays, strict=False)}
        assert_same(converters.run(folder / "out", feeds), expected, 1e-4)
    return report


def transformer(ids, mask):
    batch, length = ids.shape
    x = jnp.asarray(floats(50, 16))[ids] + jnp.asarray(floats(12, 16))[jnp.arange(length)]
    query, key, value = ((x @ floats(16, 16, seed=n) / 4).reshape(batch, length, 2, 8) for n in range(3))
    mixed = jax.nn.dot_product_attention(query, key, value, is_causal=True).reshape(batch, length, 16)
    x = jax.nn.gelu(jax.nn.standardize(x + mixed), approximate=False)
    return (x * mask[..., None]).mean(1), x[:, -1], x.reshape(-1, 16)


def token_samples():
    return [[integers(np.int32, *shape) % 50, floats(*shape)] for shape in ((1, 1), (2, 7), (3, 12))]


@pytest.mark.parametrize("target", ["tosa", extended("stablehlo"), extended("hexagon"), extended("adreno")])
def test_a_transformer_takes_any_batch_and_length_within_its_bounds(target, tmp_path):
    export = polymorphic(transformer, "batch, length", "batch, length", dtypes=[np.int32])
    assert_like_jax_at(token_samples(), transformer, export, tmp_path, target, max_dims={"batch": 3, "length": 12})


@pytest.mark.extended
def test_dimensions_stay_open_without_a_bound(tmp_path):
    export = polymorphic(transformer, "batch, length", "batch, length", dtypes=[np.int32])
    sample = dict(zip(("ids", "mask"), token_samples()[1], strict=True))
    assert_like_jax_at(token_samples()[:2], transformer, export, tmp_path, "stablehlo", dynamic=True, inputs=sample)


def test_the_assertions_of_a_module_without_names_become_constraints(tmp_path):
    def program(x, y):
        return lax.fori_loop(0, 3, lambda _, z: y * z + x.reshape(-1, 2).sum(1), y)

    text, bounds = polymorphic(program, "2*n", "n").mlir_module(), {"input_0_0": 8, "input_1_0": 4}
    assert_like_jax_at([[floats(2 * n), floats(n)] for n in (1, 3)], program, text, tmp_path, max_dims=bounds)
    with pytest.raises(ConversionError, match="input_0_0"):
        converters.run(tmp_path / "out", numbered("input", [floats(5), floats(2)]))
    report, _ = convert_source(text, "tosa", max_dims=bounds | {"input_0_0": 7})
    assert report.errors[0].code == "invalid_option" and "remainder 1" in report.errors[0].message


def windows(x):
    x = jax.nn.relu(lax.conv(x, floats(3, 2, 3, 3), (2, 2), "SAME") + floats(3, 1, 1))
    window = (1, 1, 3, 2), (1, 1, 2, 2), "SAME"
    up = lax.conv_transpose(x, floats(2, 3, 3, 3), (2, 2), "SAME", dimension_numbers=("NCHW", "OIHW", "NCHW"))
    return lax.reduce_window(x, -jnp.inf, lax.max, *window), lax.reduce_window(x, 0.0, lax.add, *window), up


def test_same_padding_with_strides_follows_the_size(tmp_path):
    samples = [[floats(1, 2, *space)] for space in ((1, 2), (6, 7), (11, 12))]
    export = polymorphic(windows, "1, 2, h, w")
    report = assert_like_jax_at(samples, windows, export, tmp_path, max_dims={"h": 12, "w": 12})
    assert report.outputs[0].shape == [1, 3, 3, 3]


def movement(x, start):
    n = x.shape[0]
    return (
        x[1:] - x[:-1],
        x[::-2],
        x[n // 2 :],
        jnp.pad(x, ((n, n % 3), (1, 0))),
        jnp.concatenate([x, x[:2]]),
        jnp.tile(x, (2, 1)),
        jnp.cumsum(x, 0),
        jnp.argmax(x, 0),
        jnp.sort(x, 0),
        lax.top_k((x.T * 9).astype(jnp.int32), n)[1],
        lax.top_k((x * 9).astype(jnp.int32), 2)[0],
        lax.dynamic_slice(x, (start, 1), (n - 1, 2)),
        lax.dynamic_update_slice(x, x[:2] * 2, (start, 0)),
        x[:, jnp.array([2, 0])],
        x.at[start].add(1),
        lax.scan(lambda h, row: (jnp.tanh(h + row), h), x[0], x)[1],
        jnp.arcsinh(x),
    )


@pytest.mark.extended
def test_indexing_and_loops_along_an_open_axis(tmp_path):
    export = polymorphic(movement, "n, 3", "", dtypes=[np.float32, np.int32], constraints_str=["n >= 2"])
    samples = [[floats(n, 3), np.int32(start)] for n, start in ((2, 0), (5, 4), (8, 1))]
    assert_like_jax_at(
        samples,
        movement,
        export,
        tmp_path,
        max_dims={"n": 8},
        inputs=dict(zip(("x", "start"), samples[1], strict=True)),
    )


def test_chlo_with_open_dimensions(tmp_path):
    text = """func.func @main(%a: tensor<?x3xf32>) -> tensor<?x3xf32> {
      %0 = chlo.sinh %a : tensor<?x3xf32> -> tensor<?x3xf32>
      return %0 : tensor<?x3xf32> }"""
    assert_like_jax_at([[floats(n, 3)] for n in (1, 4)], jnp.sinh, text, tmp_path, max_dims={"input_0_0": 5})


def test_an_op_that_needs_a_number_is_refused_by_node():
    export = polymorphic(lambda x: lax.reduce(x, 0.0, lambda a, b: a + b + a * b, [0]), "n")
    (found,) = convert_source(bytes(export.serialize()), "tosa", max_dims={"n": 4})[0].errors
    assert (found.code, found.op, found.hint) == ("unbound_dimension", "stablehlo.reduce", "Bind it: --dim n=N.")


def test_the_references_take_samples_of_different_shapes(tmp_path):
    (model := tmp_path / "model").write_bytes(bytes(polymorphic(lambda x: x * x.size, "n").serialize()))
    samples = [floats(2), floats(5), floats(2, seed=1)]
    for reference in open_source(model).references:
        for x, results in zip(samples, reference.run_all([{"x": x} for x in samples]), strict=True):
            assert_same(results, {"output_0": x * x.size})


def test_a_tosa_module_takes_any_size_within_its_bound(tmp_path):
    text = """func.func @main(%a: tensor<?x4xf32>) -> (tensor<?x2xf32>, tensor<1x4xf32>) {
      %shape = tosa.const_shape {values = dense<[-1, 2]> : tensor<2xindex>} : () -> !tosa.shape<2>
      %0 = tosa.reshape %a, %shape : (tensor<?x4xf32>, !tosa.shape<2>) -> tensor<?x2xf32>
      %1 = tosa.reduce_max %a {axis = 0 : i32} : (tensor<?x4xf32>) -> tensor<1x4xf32>
      return %0, %1 : tensor<?x2xf32>, tensor<1x4xf32> }"""
    samples = [[-abs(floats(n, 4))] for n in (1, 3, 5)]
    program = lambda a: (a.reshape(-1, 2), a.max(0, keepdims=True))  # noqa: E731
    assert_like_jax_at(samples, program, text, tmp_path, max_dims={"input_0_0": 5})
