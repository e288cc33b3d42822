"""Whole models from JAX and torch-mlir, and trips between TOSA and StableHLO."""

import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import converters
from converters.report import Report
from tests.support.checks import assert_job_verified, assert_same, assert_verified
from tests.support.marks import extended
from tests.support.mlir import TOOLS, Tosa, assert_round_trip, exported, ops_in
from tests.support.models import floats, integers
from tests.support.quantized import quantized_copy


def convolutional(image):
    def conv(x, outputs, size, stride=1, groups=1):
        filters = floats(size, size, x.shape[-1] // groups, outputs) / np.float32(size * (x.shape[-1] / groups) ** 0.5)
        layout = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, filters, (stride,) * 2, "SAME", None, None, layout, groups) + floats(outputs)

    x = lax.reduce_window(jax.nn.relu(conv(image, 16, 3, 2)), -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
    x = jax.nn.relu(x + conv(jax.nn.silu(conv(x, 16, 3, groups=16)), 16, 1))
    x = lax.reduce_window(conv(x, 24, 3), 0.0, lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID") / 4
    return jax.nn.log_softmax(x.mean((1, 2)) @ floats(24, 10))


def transformer(tokens):
    def dense(x, outputs, seed):
        return x @ (floats(x.shape[-1], outputs, seed=seed) / np.float32(x.shape[-1] ** 0.5)) + floats(outputs) / 9

    x = jnp.asarray(floats(50, 32))[tokens] + floats(12, 32)
    query, key, value = (dense(jax.nn.standardize(x), 32, seed).reshape(2, 12, 4, 8) for seed in range(3))
    x = x + dense(jax.nn.dot_product_attention(query, key, value, is_causal=True).reshape(x.shape), 32, 3)
    return x + dense(jax.nn.gelu(dense(jax.nn.standardize(x), 64, 4)), 32, 5)


@pytest.mark.parametrize(
    ("network", "sample"),
    [extended(convolutional, floats(1, 32, 32, 3)), (transformer, np.zeros((2, 12), np.int32))],
    ids=["convolutional", "transformer"],
)
@pytest.mark.parametrize("target", ["tosa", *map(extended, ("stablehlo", "hexagon", "adreno"))])
def test_networks_from_jax_through_the_service(server, target, network, sample, tmp_path):
    (tmp_path / "model").write_bytes(exported(network, sample).serialize())
    assert_job_verified(job := server.convert(tmp_path / "model", target))
    assert job["report"]["verification"]["reference"].startswith("XLA")


@pytest.mark.extended
def test_int8_resnet18_from_tosa_to_stablehlo_and_back_is_bit_equal(resnet18, tmp_path):
    model, feeds = quantized_copy(resnet18, (1, 3, 224, 224), "qdq-int8"), {"image": floats(1, 3, 224, 224)}
    reports, results = [], []
    for number, (target, name) in enumerate(
        [("tosa", "model.tosa"), ("stablehlo", "model.stablehlo.mlirbc"), ("tosa", "")]
    ):
        reports.append(converters.convert(model, target, out := tmp_path / str(number), verify=False))
        assert reports[-1].status == "succeeded", reports[-1].errors
        results.append(converters.run(out, feeds)["logits"])
        model = out / name
    assert len(np.unique(results[0])) > 50 and results[0].tobytes() == results[1].tobytes() == results[2].tobytes()
    assert reports[2].diagnostics == []  # Nothing was narrowed.
    assert ops_in(reports[2], "emit")["tosa.conv2d"] == ops_in(reports[0], "emit")["tosa.conv2d"]


@pytest.mark.extended
@pytest.mark.parametrize(("dialect", "target"), [("tosa", "stablehlo"), ("stablehlo", "tosa")])
def test_resnet18_from_torch_mlir(resnet18, dialect, target, tmp_path):
    subprocess.run([TOOLS / "torch-mlir-import-onnx", resnet18, "-o", "torch.mlir"], cwd=tmp_path, check=True)
    passes = f"builtin.module(torch-onnx-to-torch-backend-pipeline,torch-backend-to-{dialect}-backend-pipeline)"
    subprocess.run(
        [TOOLS / "torch-mlir-opt", "torch.mlir", f"--pass-pipeline={passes}", "-o", "model"], cwd=tmp_path, check=True
    )
    assert_verified(report := converters.convert(tmp_path / "model", target, tmp_path / "out"))
    assert report.diagnostics == [] and ops_in(report, "simplify")["transpose"] == 1


JAX_STEPS = [
    lambda a, b: jnp.tanh(a @ b.T),
    lambda a, b: jnp.where(a > b, a, b * 0.5),
    lambda a, b: jnp.cumsum(a, 0) / 4 - b[::-1],
    lambda a, b: jax.nn.softmax(a) + jnp.sort(b),
    lambda a, b: a[jnp.argmax(b, 1)],
    lambda a, b: a.at[jnp.argmin(b, 0)].add(b),
    lambda a, b: lax.reduce_window(a, -jnp.inf, lax.max, (2, 3), (1, 1), "SAME"),
    lambda a, b: lax.conv(a[None, None], b[None, None, :3, :2], (1, 1), "SAME")[0, 0] / 3,
    lambda a, b: jnp.concatenate([a[:, ::2], jnp.pad(b[1:, :2], ((1, 0), (0, 0)))], 1),
    lambda a, b: lax.fori_loop(0, jnp.argmax(a[0]), lambda _, x: jnp.sin(x) + a, b),
    lambda a, b: ((a * 8).astype(jnp.int32) % 3).astype(jnp.float32) + jnp.clip(b, -1, 1),
]
BYTE = {"scale32": True, "per_channel": False, "input_unsigned": False, "output_unsigned": False, "dtype": np.int8}


def to_bytes(m, x, shift, rounding="SINGLE_ROUND"):
    return m.rescale(x, np.int32(1518500250), np.int8(shift), np.int32(0), np.int8(-3), rounding_mode=rounding, **BYTE)


ZEROS, WINDOW = (np.int8(4), np.int8(-9)), {"stride": [1, 1], "pad": [1] * 4}
TOSA_STEPS = [
    lambda m, a, b: to_bytes(m, m.mul(a, b, np.int8(0), dtype=np.int32), 37, "DOUBLE_ROUND"),
    lambda m, a, b: to_bytes(m, m.add(m.cast(a, dtype=np.int32), m.cast(b, dtype=np.int32)), 31),
    lambda m, a, b: to_bytes(
        m,
        m.conv2d(
            a,
            integers(np.int8, 4, 3, 3, 4),
            np.int32(7),
            *ZEROS,
            dtype=np.int32,
            acc_type="i32",
            dilation=[1, 1],
            **WINDOW,
        ),
        40,
    ),
    lambda m, a, b: m.avg_pool2d(a, *ZEROS, kernel=[3, 3], acc_type="i32", **WINDOW),
    lambda m, a, b: m.max_pool2d(a, kernel=[3, 3], **WINDOW),
    lambda m, a, b: m.table(m.negate(a, *ZEROS), integers(np.int8, 256)),
    lambda m, a, b: m.bitwise_xor(m.transpose(a, perms=[0, 3, 1, 2]), m.reverse(b, axis=2)),
    lambda m, a, b: m.arithmetic_right_shift(a, m.bitwise_and(b, np.full((1, 1, 1, 1), 3, np.int8)), round=True),
]
few = settings(max_examples=settings().max_examples // 2)


def programs(steps):
    return st.lists(st.tuples(st.sampled_from(steps), st.integers(0, 9), st.integers(0, 9)), min_size=3, max_size=6)


def run_steps(program, values, *context):
    for step, first, second in program:
        values.append(step(*context, values[-1 - first % 2], values[second % len(values)]))
    return values[-1], values[-2]


@pytest.mark.extended
@few
@given(programs(JAX_STEPS))
def test_random_stablehlo_goes_to_tosa_and_back(tmp_path_factory, program):
    arrays, folder = [floats(4, 4), floats(4, 4, seed=1)], tmp_path_factory.mktemp("trip")
    export = exported(lambda *given: run_steps(program, list(given)), *arrays)
    assert_round_trip(bytes(export.serialize()), "tosa", "stablehlo", arrays, folder)
    names = [one.name for one in Report.load(folder / "hop1").inputs]
    results = converters.run(folder / "hop1", dict(zip(names, arrays, strict=True)))
    assert_same(results, dict(zip(results, map(np.asarray, export.call(*arrays)), strict=True)), 1e-4)


@pytest.mark.extended
@few
@given(programs(TOSA_STEPS))
def test_random_tosa_goes_to_stablehlo_and_back(tmp_path_factory, program):
    m = Tosa()
    outputs = run_steps(program, [m.feed(integers(np.int8, 1, 4, 4, 4, seed=seed)) for seed in (0, 1)], m)
    assert_round_trip(m.text(*outputs), "stablehlo", "tosa", m.arrays, tmp_path_factory.mktemp("trip"))
