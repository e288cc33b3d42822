"""What a TFLite file can hold beside its operators: signatures, state, packed weights, and things to refuse."""

import io
import zipfile

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import converters
from converters.formats.tflite.loading import load_model, map_file
from converters.formats.tflite.tensors import array_of
from tests.converters.importers.tflite.cases import CASES, filters, grid
from tests.converters.importers.tflite.networks import classifier
from tests.support.checks import assert_same, assert_verified, codes
from tests.support.models import floats
from tests.support.tflite import FLOAT, Kind, Tflite, made
from tests.support.vela import vela


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.tflite"


def results(path, inputs, target="tosa", **options):
    assert_verified(converters.convert(path, target, path.with_name("out"), inputs=inputs, **options))
    return converters.run(path.with_name("out"), inputs)


def errors(path, **options):
    return converters.convert(path, "tosa", path.with_name("out"), **options).errors


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8"])
def test_a_network(target, dtype, path):
    net, _ = classifier(path, dtype)
    assert_same(results(path, net.inputs, target), net.expected())


@pytest.fixture
def two_signatures(path):
    net = Tflite()
    b, a = net.input("serving_default_b:0", [3]), net.input("serving_default_a:0", [3])
    difference, total = net.op("SUB", a, b), net.op("ADD", a, b)
    net.signature("encode", net, {"a": a, "b": b}, {"sum": total, "difference": difference})
    other = net.subgraph()
    code = other.input("decode_code:0", [2])
    other.returns(text := other.op("TANH", code))
    net.signature("decode", other, {"code": code}, {"text": text})
    return net.save(path, difference, total)


def test_names_are_the_signatures_and_the_order_is_the_subgraphs(two_signatures, tmp_path):
    a, b = floats(3), floats(3, seed=1)
    assert_same(results(two_signatures, {"a": a, "b": b}), {"difference": a - b, "sum": a + b})
    assert [x.name for x in converters.convert(two_signatures, "tosa", tmp_path, verify=False).inputs] == ["b", "a"]


def test_another_signature(two_signatures):
    assert_same(results(two_signatures, {"code": floats(2)}, signature="decode"), {"text": np.tanh(floats(2))})
    (found,) = errors(two_signatures, signature="decoder")
    assert (found.code, '"decode"' in found.hint) == ("invalid_option", True)


def test_only_tflite_has_signatures(example, tmp_path):
    assert codes(converters.convert(example, "tosa", tmp_path, signature="decode")) == ["invalid_option"]


def test_an_open_dimension_is_bound_by_samples_or_by_name(target, path):
    net, weights = Tflite(), floats(5, 4)
    x = net.input("x", [1, 4], shapeSignature=[-1, 4])
    net.save(path, net.op("FULLY_CONNECTED", x, weights, None, name="y"))
    assert_same(results(path, {"x": floats(3, 4)}, target), {"y": floats(3, 4) @ weights.T})
    report = converters.convert(path, target, path.with_name("out"), input_shapes={"x": [7, 4]}, verify=False)
    assert report.outputs[0].shape == [7, 5]


def test_a_fixed_input(two_signatures):
    a = floats(3)
    assert_same(results(two_signatures, {"a": a}, fixed_inputs={"b": 2}), {"difference": a - 2, "sum": a + 2})


def test_state_is_carried_from_call_to_call(path):
    net = Tflite()
    x, state = net.input("x", [1, 3]), net.state("memory", [1, 2])
    weights, recurrent = floats(2, 3), floats(2, 2, seed=1)
    net.save(path, net.op("RNN", x, weights, recurrent, np.zeros(2, "float32"), state, name="y"))
    first = results(path, {"x": floats(1, 3), "memory": np.zeros((1, 2), "float32")})
    second = converters.run(path.with_name("out"), {"x": floats(1, 3), "memory": first["memory/next"]})
    product = floats(1, 3) @ weights.T
    np.testing.assert_allclose(second["y"], product + product @ recurrent.T, atol=1e-5)
    assert "is state" in errors(path, fixed_inputs={"memory": 0})[0].message


def test_buffers_behind_the_flatbuffer_stay_mapped(path):
    net, weights = Tflite(), floats(5, 4)
    stored = net.constant(weights)
    net.returns(net.op("FULLY_CONNECTED", net.input("x", [1, 4]), stored, None, name="y"))
    net.model.buffers[-1] = made(schema.BufferT, offset=4096, size=weights.nbytes)
    path.write_bytes(net.content().ljust(4096, b"\0") + weights.tobytes())
    assert_same(results(path, net.inputs), {"y": net.inputs["x"] @ weights.T})
    model = load_model(data := map_file(path))
    assert np.shares_memory(array_of(model, model.subgraphs[0].tensors[stored.index]), np.frombuffer(data, "uint8"))
    path.with_name("short").write_bytes(path.read_bytes()[:-1])
    assert "beyond the end" in errors(path.with_name("short"))[0].message


def sparse_constant(net, dense, block):
    """Stores a matrix in compressed rows, with blocks that are `block` wide."""
    blocks = dense.reshape(len(dense), -1, block)
    is_kept = blocks.any(-1)

    def indices(numbers):
        return made(schema.Int32VectorT, values=np.asarray(numbers).tolist())

    columns = made(schema.DimensionMetadataT, format=schema.DimensionType.SPARSE_CSR)
    columns.arraySegments, columns.arrayIndices = indices([0, *is_kept.sum(1).cumsum()]), indices(is_kept.nonzero()[1])
    columns.arraySegmentsType = columns.arrayIndicesType = schema.SparseIndexVector.Int32Vector
    rows, within = (made(schema.DimensionMetadataT, denseSize=size) for size in (len(dense), block))
    sparsity = made(schema.SparsityParametersT, traversalOrder=[0, 1], dimMetadata=[rows, columns])
    if block > 1:
        sparsity.traversalOrder, sparsity.blockMap, sparsity.dimMetadata = [0, 1, 2], [1], [rows, columns, within]
    return net.constant(blocks[is_kept], shape=dense.shape, sparsity=sparsity)


@pytest.mark.parametrize(("block", "dtype"), [(1, "float32"), (4, "float32"), (2, "float16")])
def test_sparse_weights(block, dtype, path):
    net = Tflite()
    dense = (floats(6, 8) * (floats(6, 8 // block, seed=1) > 0).repeat(block, 1)).astype(dtype)
    weights = net.op("DENSIFY", sparse_constant(net, dense, block))
    if dtype == "float16":
        weights = net.op("DEQUANTIZE", weights, out=FLOAT)
    net.save(path, net.op("FULLY_CONNECTED", net.input("x", [2, 8]), weights, None, name="y"))
    assert_same(results(path, net.inputs), {"y": net.inputs["x"] @ dense.astype("float32").T})


def test_the_fault_in_the_reference_kernel_of_lrn_is_overruled(path):
    net = Tflite()
    net.save(
        path, net.op("LOCAL_RESPONSE_NORMALIZATION", net.input("x", [1, 2, 2, 6]), radius=1, bias=1, alpha=1, beta=1)
    )
    x = net.inputs["x"]
    squares = np.pad(x * x, [(0, 0)] * 3 + [(1, 1)])
    (actual,) = results(path, net.inputs).values()
    np.testing.assert_allclose(actual, x / (1 + squares[..., :-2] + squares[..., 1:-1] + squares[..., 2:]), rtol=1e-4)


def test_ties_at_the_edge_of_an_integer_artifact(path):
    """The caller quantizes then, and LiteRT rounds a tie away from zero."""
    net = Tflite()
    ties = (np.arange(-24, 24).reshape(1, 4, 4, 3) + 0.5) / 8
    x = net.op("QUANTIZE", net.input("x", ties.shape, data=ties), out=Kind("int8", 1 / 8, 0))
    x = net.op("CONV_2D", x, *filters(net, x, (8, 1, 1, 3)), out=grid(net, "int8", 2), strideH=1, strideW=1)
    net.save(path, net.op("DEQUANTIZE", x, out=FLOAT))
    for options in ({}, {"profile": "int"}):
        report = converters.convert(path, "tosa", path.with_name("out"), inputs=net.inputs, **options)
        assert_verified(report)
        assert report.verification.outputs[0].max_abs_error == 0


def test_every_refused_operator_is_named_and_comes_in_a_reproducer(path):
    net = Tflite()
    x = net.op("TANH", net.input("x", [1, 4]), name="before")
    boxes = net.op("PosenetDecoderOp", x, custom=True, name="boxes")
    net.save(
        path, boxes, net.op("FlexErfc", x, custom=True, name="<erfc>"), net.op("UNIQUE", x, name="set"), runs=False
    )
    report = converters.convert(path, "tosa", out := path.with_name("out"))
    assert [(x.code, x.node, x.op) for x in report.errors] == [
        ("unsupported_operator", "boxes", "PosenetDecoderOp"),
        ("unsupported_operator", "<erfc>", "FlexErfc"),
        ("unsupported_operator", "set", "UNIQUE"),
    ]
    assert "TensorFlow's Erfc" in report.errors[1].message
    assert (report.repro.model, report.repro.nodes) == ("repro.tflite", ["boxes", "<erfc>", "set"])
    assert errors(out / "repro.tflite") == report.errors
    assert_same(results(path, net.inputs, cut_outputs=["before"]), {"before": np.tanh(net.inputs["x"])})


def test_a_cut_of_a_quantized_model_has_stored_integers_at_its_edges(path):
    net, _ = classifier(path, float_edges=True)
    stem = results(path, net.inputs, cut_outputs=["stem"])
    assert stem["stem"].dtype == "int8"
    assert_same(results(path, stem, cut_inputs=["stem"]), net.expected())
    assert 'Did you mean "stem"' in errors(path, cut_outputs=["stam"])[0].hint


def test_a_task_of_mediapipe(path):
    def zipped(files):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return buffer.getvalue()

    net, _ = classifier(path)
    model, task = path.read_bytes(), path.with_name("gestures.task")
    task.write_bytes(bytes(2) + zipped({"classifier.tflite": model, "labels.txt": "up"}))
    assert_same(results(task, net.inputs), net.expected())
    task.write_bytes(zipped({"classifier.tflite": model, "hands.task": zipped({"detector.tflite": model})}))
    (found,) = errors(task)
    assert "hands.task/detector.tflite" in found.message + found.hint
    assert_same(results(task, net.inputs, archive_member="hands.task/detector.tflite"), net.expected())


def test_a_model_with_its_labels_zipped_behind_it(path):
    net, _ = classifier(path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("labels.txt", "up")
    assert_same(results(path, net.inputs), net.expected())


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_vela_puts_all_of_the_integer_artifact_on_the_npu(dtype, path, tmp_path):
    classifier(path, dtype, float_edges=True)
    assert_verified(converters.convert(path, "tosa", tmp_path / "out", profile="int"))
    assert vela(tmp_path / "out/model.tosa", tmp_path).cpu_operators == 0


def test_vela_fuses_the_artifact_as_well_as_the_file(path, tmp_path):
    net = Tflite()
    x = net.input("x", [1, 32, 32, 8], grid(net, "int8"))
    weights = net.weights(8, 3, 3, 8, kind=Kind("int8", [1e-30] + [0.004] * 7))  # Training has left a channel dead.
    y = net.op("CONV_2D", x, weights, np.zeros(8, "int32"), out=grid(net, "int8", 8), strideH=1, strideW=1)
    net.save(path, net.op("ADD", x, y, out=grid(net, "int8", 12)))
    assert_verified(converters.convert(path, "tosa", tmp_path / "out", profile="int"))
    assert vela(tmp_path / "out/model.tosa", tmp_path).cycles <= 1.02 * vela(path, tmp_path).cycles


def test_a_file_that_vela_has_compiled_is_recognised(path, tmp_path):
    vela(classifier(path)[1], tmp_path)
    (found,) = errors(tmp_path / "m_vela.tflite")
    assert (found.code, "Vela has compiled" in found.message) == ("unsupported_format", True)


@pytest.mark.parametrize("name", ["convolutions-int16", "transposed_convolutions-int16", "batch_matmul-int16"])
def test_48_bit_sums_are_written_and_read_again(name, target, path, tmp_path):
    net = Tflite()
    net.save(path, *CASES[name](net))
    report = converters.convert(path, "tosa", tmp_path / "first", verify=False)
    assert "i48" in (tmp_path / "first/model.tosa.mlir").read_text()
    assert any("EXT-INT16" in found.message for found in report.diagnostics)
    form = "model.tosa" if target in ("tosa", "hexagon") else "model.tosa.mlir"
    assert_same(results(tmp_path / "first" / form, net.inputs, target), net.expected())
