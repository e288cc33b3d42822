import io
import pickle
import zipfile

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper
from safetensors.numpy import save as safetensors_bytes

import converters
from app.example import example_model
from tests.support.checks import assert_verified, codes
from tests.support.models import Net, floats

EXAMPLE = example_model().SerializeToString()


def zipped(name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, b"data")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "code", "words"),
    [
        (b"", "empty_file", "empty"),
        (EXAMPLE[: len(EXAMPLE) // 2], "truncated_model", "truncated"),
        (EXAMPLE[:2], "truncated_model", "truncated"),
        (EXAMPLE[:-6], "truncated_model", "truncated"),
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
            "git_lfs_pointer",
            "Git LFS",
        ),
        (zipped("model/data.pkl"), "unsupported_format", "PyTorch"),
        (pickle.dumps({"weight": 1}, 2), "unsupported_format", "PyTorch"),
        (b"\x1c\0\0\0TFL3" + bytes(40), "invalid_model", "TFLite"),
        (safetensors_bytes({"w": floats(2)}), "unsupported_format", "safetensors"),
        (zipped("notes.txt"), "unsupported_format", "zip archive"),
        (b"\n<!DOCTYPE html><html>", "unsupported_format", "web page"),
        (b"hello, world", "unsupported_format", "not an ONNX model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_are_no_model(tmp_path, content, code, words):
    (tmp_path / "model.onnx").write_bytes(content)
    report = converters.convert(tmp_path / "model.onnx", "tosa", tmp_path / "out")
    assert (report.status, codes(report)) == ("failed", [code])
    assert words in report.errors[0].message and report.errors[0].hint
    assert (tmp_path / "out/report.json").exists()


def test_a_missing_file_an_unknown_target_and_an_unknown_option(tmp_path, example):
    assert codes(converters.convert(tmp_path / "nope", "tosa", tmp_path)) == ["unreadable_file"]
    assert codes(converters.convert(example, "gpu", tmp_path)) == ["unknown_target"]
    report = converters.convert(example, "tosa", tmp_path, dim={"n": 1})
    assert (codes(report), '"dims"' in report.errors[0].hint) == (["unknown_option"], True)


def test_external_weights(tmp_path):
    model, weights = tmp_path / "model.onnx", tmp_path / "weights.bin"
    onnx.save(example_model(), model, save_as_external_data=True, location=weights.name, size_threshold=0)
    assert_verified(converters.convert(model, "tosa", tmp_path / "out"))
    weights.write_bytes(weights.read_bytes()[:100])
    assert codes(converters.convert(model, "tosa", tmp_path / "out")) == ["missing_external_data"]
    weights.unlink()
    report = converters.convert(model, "tosa", tmp_path / "out")
    assert (codes(report), "weights.bin" in report.errors[0].message) == (["missing_external_data"], True)


@pytest.mark.parametrize("location", ["../secret.bin", "{folder}/secret.bin", "a/../../secret.bin"])
def test_external_weights_stay_in_the_models_folder(tmp_path, location):
    (tmp_path / "secret.bin").write_bytes(bytes(1 << 16))
    model = example_model()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location.format(folder=tmp_path))
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/model.onnx").write_bytes(model.SerializeToString())
    assert codes(converters.convert(tmp_path / "inner/model.onnx", "tosa", tmp_path / "out")) == [
        "unsafe_external_data"
    ]


def test_every_node_at_fault_is_named_at_once(tmp_path):
    net = Net()
    x = net.input("x", [1, 1, 9000, 4])
    custom = net.Mystery(net.Relu(x), name="first", domain="acme")
    after_unknown = net.Multinomial(net.Relu(custom), name="second")
    pooled = net.MaxRoiPool(x, floats(1, 5), pooled_shape=[9000, 4], name="third")
    too_wide = net.Conv(pooled, floats(1, 1, 8500, 1), name="fourth")  # Imports, but exceeds TOSA's level.
    dynamic = net.Reshape(x, net.input("shape", [2], np.int64), name="fifth")
    net.Multinomial(x, name="dead")
    report = converters.convert(net.save(tmp_path / "m.onnx", after_unknown, too_wide, dynamic), "tosa", tmp_path)
    assert [(found.node, found.op, found.code) for found in report.errors] == [
        ("first", "Mystery", "unsupported_operator"),
        ("second", "Multinomial", "unsupported_operator"),
        ("third", "MaxRoiPool", "unsupported_operator"),
        ("fifth", "Reshape", "dynamic_operand"),
        ("fourth", "Conv", "not_legalizable"),
    ]
    assert all(found.hint and found.node in found.message for found in report.errors)
    assert [stage.name for stage in report.stages if (tmp_path / stage.ir).exists()][-1] == "legalize"
    assert not (tmp_path / "model.tosa").exists()


@pytest.mark.parametrize(
    ("build", "code", "words"),
    [
        (lambda net, x: net.Add(x, floats(5)), "invalid_node", "do not broadcast"),
        (lambda net, x: net.Add(x, np.int32(1)), "invalid_node", "types differ"),
        (lambda net, x: net.Softmax(x, axis=7), "invalid_node", "out of range"),
        (lambda net, x: net.Relu(x, slope=2), "invalid_node", "slope"),
        (lambda net, x: net.Gather(x, [9]), "invalid_node", "out of range"),
        (lambda net, x: net.Cast(x, to=onnx.TensorProto.STRING), "unsupported_type", "string"),
        (lambda net, x: net.Relu("ghost"), "invalid_model", "ghost"),
        (lambda net, x: net.Add(x, "loop", outputs=["loop"]), "invalid_model", "depends on itself"),
        (lambda net, x: net.Dropout(x, np.float32(0.5), True), "unsupported_operator", "training"),
    ],
)
def test_malformed_nodes(tmp_path, build, code, words):
    net = Net()
    report = converters.convert(net.save(tmp_path / "m.onnx", build(net, net.input("x", [2, 3]))), "tosa", tmp_path)
    assert (codes(report), words in report.errors[0].message) == ([code], True), report.errors


@pytest.mark.parametrize("opset", [5, 99])
def test_opsets_out_of_range(tmp_path, opset):
    net = Net(opset)
    assert codes(
        converters.convert(net.save(tmp_path / "m.onnx", net.Relu(net.input("x", [1]))), "tosa", tmp_path)
    ) == ["unsupported_opset"]


def test_a_function_that_calls_itself(tmp_path):
    net, opsets = Net(), [helper.make_opsetid("local", 1)]
    net.functions = [
        helper.make_function("local", "F", ["a"], ["b"], [helper.make_node("F", ["a"], ["b"], domain="local")], opsets)
    ]
    report = converters.convert(
        net.save(tmp_path / "m.onnx", net.F(net.input("x", [1]), domain="local")), "tosa", tmp_path
    )
    assert "nest more than" in report.errors[0].message


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"imag": floats(1)}, "not an input"),
        ({"image": floats(1, 3, 8, 8)}, "fixed at 16"),
        ({"image": np.full((1, 3, 16, 16), "a")}, "do not fit"),
        (None, ".npz"),
    ],
)
def test_bad_sample_inputs(tmp_path, example, arrays, words):
    (tmp_path / "junk.npz").write_text("junk")
    report = converters.convert(example, "tosa", tmp_path, inputs=arrays or tmp_path / "junk.npz")
    assert (set(codes(report)), words in report.errors[0].message) == ({"invalid_inputs"}, True)


def _structure():
    """A model that is nearly all structure, so that damage doesn't just change a weight."""
    net = Net(17)
    x = net.Conv(net.input("x", [1, 1, 4, 4]), floats(1, 1, 1, 2), pads=[0, 1, 0, 0], strides=[1, 1])
    x = net.MaxPool(x, kernel_shape=[2, 2], ceil_mode=1)
    x = net.Transpose(net.Reshape(net.Slice(x, [0], [2], [3]), [3, -1]), perm=[1, 0])
    return net.model(net.Softmax(net.Concat(x, x, axis=0), axis=1)).SerializeToString()


@settings(max_examples=400)
@given(st.lists(st.tuples(st.integers(0, len(_structure()) - 1), st.integers(0, 255)), min_size=1, max_size=3))
def test_damaged_models_never_cause_an_internal_error(tmp_path, changes):
    data = bytearray(_structure())
    for position, byte in changes:
        data[position] = byte
    (tmp_path / "model.onnx").write_bytes(data)
    report = converters.convert(tmp_path / "model.onnx", "tosa", tmp_path / "out", verify=False)
    assert "internal_error" not in codes(report), report.errors
