"""Weights in blocks stay packed from each kind of file, and quantize=w4 makes them."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import OpResolverType
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import converters
from converters.ir.types import rounded_up
from converters.pipeline.recheck import recheck
from converters.quantizer.block_rounding import in_blocks
from tests.support.checks import assert_like_runtime, assert_same, assert_verified, codes, onnx_runtime
from tests.support.decoders import MS, decoder, runtime_text
from tests.support.marks import extended
from tests.support.models import Net, floats, integers
from tests.support.tflite import RELU, Kind, Tflite, made

OUTPUTS, DEPTH = 200, 256


def assert_packed(report, bits, matrices):
    """With scales of float32 for blocks of 32, and room for zero points, whole tiles and code."""
    sizes = {artifact.name: artifact.bytes for artifact in report.artifacts}
    if stored := sizes.get("weights.bin") or sizes.get("model.stablehlo.mlirbc"):
        assert stored < matrices * rounded_up(OUTPUTS, 32) * DEPTH * (bits + 2.5) / 8


def fields(dtype, *shape, seed=0):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max, shape, endpoint=True).astype(dtype)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, np.uint8])
def test_blocked_qdq_as_onnx_runtimes_quantizer_writes_it(target, dtype):
    """Its scales have either sign."""
    net, blocks = Net(), DEPTH // 32

    def dequantized(shape, axis, seed):
        by_block = (blocks, OUTPUTS) if axis == 0 else (OUTPUTS, blocks)
        parts = fields(dtype, *shape, seed=seed), floats(*by_block) / 256, fields(dtype, *by_block, seed=9)
        return net.DequantizeLinear(*parts, axis=axis, block_size=32)

    x = net.Gather(dequantized((OUTPUTS, DEPTH), 1, 1), net.feed(np.array([[3, -1, 0]])))
    outputs = [net.MatMul(x, dequantized((DEPTH, OUTPUTS), 0, 2))]
    outputs.append(net.Gemm(net.Flatten(x, axis=2), dequantized((OUTPUTS, DEPTH), 1, 1), transB=1))
    report = assert_like_runtime(net, outputs, target, tolerance=1e-4)
    assert_packed(report, ml_dtypes.iinfo(dtype).bits, matrices=2)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_an_embedding_of_four_bit_elements(dtype):
    net = Net()
    ids, table = net.feed(np.array([[3, -1, 0]])), net.weight(fields(dtype, 9, 48))
    zeros = [], [fields(dtype, 9, 3, seed=1)]
    outputs = [net.GatherBlockQuantized(table, ids, floats(9, 3), *x, block_size=16, **MS) for x in zeros]
    assert_like_runtime(net, outputs, "stablehlo")


def test_many_rows_and_a_bound_on_them(target, tmp_path):
    net = Net()
    matrix = integers(np.uint8, OUTPUTS, 8, 16), floats(OUTPUTS, 8) / 64
    y = net.MatMulNBits(net.input("x", [3, "n", DEPTH]), *matrix, K=DEPTH, N=OUTPUTS, block_size=32, **MS)
    model, feeds = net.save(tmp_path / "m.onnx", net.Relu(y)), {"x": floats(3, 7, DEPTH) * floats(DEPTH) ** 5}
    assert_verified(report := converters.convert(model, target, tmp_path, max_dims={"n": 11}, inputs=feeds))
    assert_same(converters.run(tmp_path, feeds), onnx_runtime(model, feeds), 1e-4)
    assert_packed(report, 4, matrices=1)


def in_tflite_blocks(net, block=32, zero_points=-1):
    scales = net.constant((abs(floats(OUTPUTS, DEPTH // 32)) / 64).astype(np.float16))
    weights = net.constant(integers(np.uint8, OUTPUTS, DEPTH // 2), Kind("int4"), shape=(OUTPUTS, DEPTH))
    net.graph.tensors[weights.index].quantization = made(
        schema.QuantizationParametersT,
        detailsType=schema.QuantizationDetails.BlockwiseQuantization,
        details=made(schema.BlockwiseQuantizationT, scales=scales.index, zeroPoints=zero_points, blockSize=block),
    )
    return weights


def test_tflite_with_a_tied_embedding_and_an_activation(target, tmp_path):
    net, float32 = Tflite(), Kind()
    net.kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    weights = in_tflite_blocks(net)
    rows = net.op("EMBEDDING_LOOKUP", net.input("ids", [3], Kind("int32"), [7, 0, 199]), weights, out=float32)
    plain = net.op("FULLY_CONNECTED", rows, weights, floats(OUTPUTS), name="plain")
    fused = net.op("FULLY_CONNECTED", rows, weights, floats(OUTPUTS), name="fused", fusedActivationFunction=RELU)
    model = net.save(tmp_path / "m.tflite", plain, fused)
    assert_verified(report := converters.convert(model, target, tmp_path, inputs=net.inputs))
    assert_same(converters.run(tmp_path, net.inputs), net.expected(), 1e-4)
    assert_packed(report, 4, matrices=1.1)


@pytest.mark.parametrize(
    ("changed", "said"),
    [({"block": 64}, "scales are not [200, 4]"), ({"block": 0}, "do not fit"), ({"zero_points": 1}, "no zero")],
)
def test_tflite_blocks_that_do_not_fit(changed, said, tmp_path):
    net = Tflite()
    y = net.op("FULLY_CONNECTED", net.input("x", [1, DEPTH]), in_tflite_blocks(net, **changed), None)
    (refusal,) = converters.convert(net.save(tmp_path / "m.tflite", y, runs=False), "tosa", tmp_path).errors
    assert said in refusal.message


@given(
    arrays(np.float32, (3, 40), elements=st.floats(-(2.0**100), 2.0**100, width=32, allow_subnormal=False)),
    st.sampled_from([4, 8]),
)
def test_rounding_is_no_worse_than_to_the_nearest_of_plain_steps(matrix, bits):
    packed, scales = in_blocks(matrix, bits)
    steps = packed if bits == 8 else np.stack([packed & 15, packed >> 4], -1).reshape(3, 2, 32)
    half, blocks = 2 ** (bits - 1), np.pad(matrix.astype(float), [(0, 0), (0, 24)]).reshape(3, 2, 32)
    peaks = np.take_along_axis(blocks, abs(blocks).argmax(-1)[..., None], -1)
    step = np.where(peaks, peaks / -half, 1)
    plain = np.rint(blocks / step).clip(-half, half - 1) * step
    errors = [np.linalg.norm(x - blocks, axis=-1) for x in ((steps - float(half)) * scales[..., None], plain)]
    # A stored scale has 11 bits, and is a multiple of 2^-15 of its row's largest.
    of_scales = np.linalg.norm(blocks, axis=-1) / 2**10 + abs(peaks).max(1) / 2**11
    assert (errors[0] <= errors[1] + of_scales + 1e-36).all()


def perceptron(path):
    net = Net()
    x = net.Gemm(net.input("x", ["batch", 200]), floats(DEPTH, 200) / 14, floats(DEPTH), transB=1, name="first")
    x = net.MatMul(net.Relu(x), net.Transpose(floats(OUTPUTS, DEPTH) / 16), name="second")
    return net.save(path, net.MatMul(x, floats(OUTPUTS, 3), name="tiny"))


def test_w4_needs_no_samples_and_its_file_keeps_open_dimensions(target, tmp_path):
    model = perceptron(tmp_path / "m.onnx")
    assert_verified(report := converters.convert(model, target, tmp_path / "out", quantize="w4"))
    precisions = {x.node: x.precision for x in report.quantization.layers}
    assert precisions == {"first": "int4", "second": "int4", "tiny": "float"}
    assert_packed(report, 4, matrices=2.1)
    feeds = {"x": floats(50, 200)}
    (exact,), (rounded,) = (onnx_runtime(x, feeds).values() for x in (model, tmp_path / "out/model.quantized.onnx"))
    assert 16 < 10 * np.log10(np.square(exact).sum() / np.square(rounded - exact).sum()) < 22
    assert (tmp_path / "out/model.quantized.onnx").stat().st_size < model.stat().st_size / 5


def test_w4_heeds_its_controls(tmp_path):
    model = perceptron(tmp_path / "m.onnx")

    def convert(source=model, **options):
        return converters.convert(source, "stablehlo", tmp_path / "out", quantize="w4", **options)

    assert [x.precision for x in convert(keep_float=["sec*"]).quantization.layers] == ["int4", "float", "float"]
    assert_verified(recheck(model, tmp_path / "out", tmp_path / "again"))
    assert codes(convert(min_snr_db=40)) == ["quantization_loss"]
    assert 'Did you mean "first"' in convert(keep_float=["frist"]).errors[0].hint
    net = Net()
    weightless = net.save(tmp_path / "relu.onnx", net.Relu(net.input("x", [4])))
    assert "finds no dense layer" in convert(weightless).errors[0].message


def test_w4_of_a_tflite_model(tmp_path):
    net = Tflite()
    y = net.op("FULLY_CONNECTED", net.input("x", [2, DEPTH]), net.weights(OUTPUTS, DEPTH), net.weights(OUTPUTS))
    assert_verified(
        report := converters.convert(net.save(tmp_path / "m.tflite", y), "stablehlo", tmp_path, quantize="w4")
    )
    assert 19 < report.quantization_loss[0].snr_db < 24
    assert_packed(report, 4, matrices=1)


@pytest.mark.extended
@pytest.mark.parametrize(("vocabulary", "precision"), [(101, "int4"), extended(8192, "int8")])
def test_w4_of_a_decoder_ties_its_embedding(vocabulary, precision, tmp_path):
    model = decoder(tmp_path, external=True, style="written_out", bits=None, vocabulary=vocabulary, layers=1)
    assert_verified(report := converters.convert(model, "stablehlo", out := tmp_path / "out", llm=True, quantize="w4"))
    assert {x.precision for x in report.quantization.layers if x.op == "Gather" or x.node == "head"} == {precision}
    assert 0.5 < report.quantization_loss[0].top1_agreement <= 1
    stored = onnx.load(out / "model.quantized.onnx").graph.initializer
    assert sum(vocabulary in tensor.dims for tensor in stored) == 2  # The packed bytes, and their scales.
    assert converters.generate(out, [4, 2], 6) == runtime_text(out / "model.quantized.onnx", [4, 2], 6)
