"""Operators from outside the standards, and files that are no model of ours."""

import struct
import zipfile

import jax
import numpy as np
import pytest
from ai_edge_litert.interpreter import OpResolverType

import converters
from converters.pipeline.recheck import recheck
from tests.support.checks import assert_verified, codes
from tests.support.marks import quick_on
from tests.support.models import Net, floats
from tests.support.tflite import Tflite

FUNCTIONS = """
<domain: "acme", opset_import: ["": 21, "acme.inner": 1]>
Leaky <slope> (X) => (Y) {
  P = acme.inner.Twice(X)
  Y = LeakyRelu <alpha: float = @slope> (P)
}
<domain: "acme.inner", opset_import: ["": 21]>
Twice (X) => (Y) { Y = Add(X, X) }
"""


def with_custom_operator(folder, opset=21):
    net = Net(opset)
    y = net.Leaky(net.MatMul(net.input("x", [2, 8]), floats(8, 8)), domain="acme", slope=0.25, name="mine")
    return net.save(folder / "m.onnx", net.Neg(y, outputs=["y"]))


@pytest.mark.parametrize(("opset", "options"), [(21, {"per_layer": True}), (13, {}), (21, {"quantize": "w8a16"})])
def test_a_file_of_functions_gives_a_custom_operator_its_meaning(opset, options, tmp_path):
    model, feeds = with_custom_operator(tmp_path, opset), {"x": floats(2, 8)}
    assert "operators.onnxtxt" in converters.convert(model, "tosa", tmp_path / "out").errors[0].hint
    (tmp_path / "operators.onnxtxt").write_text(FUNCTIONS, encoding="utf-8-sig", newline="\r\n")
    assert_verified(converters.convert(model, "tosa", tmp_path / "out", inputs=feeds, **options))
    doubled = 2 * feeds["x"] @ floats(8, 8)
    expected = -np.where(doubled > 0, doubled, doubled / 4)
    tolerance = 0.1 if "quantize" in options else 1e-5
    np.testing.assert_allclose(converters.run(tmp_path / "out", feeds)["y"], expected, atol=tolerance)


def test_a_mistake_in_that_file_is_placed(tmp_path):
    (tmp_path / "operators.onnxtxt").write_text(FUNCTIONS.replace("Add(X, X)", "Add(X, X"))
    (found,) = converters.convert(with_custom_operator(tmp_path), "tosa", tmp_path / "out").errors
    assert found.code == "syntax_error" and "operators.onnxtxt" in found.message and "line: 8" in found.message


@quick_on("tosa")
@pytest.mark.parametrize(("is_last", "activation", "dtype"), [(1, 1, np.float32), (0, 0, np.float16)])
def test_onnx_runtimes_group_norm(is_last, activation, dtype, target, tmp_path):
    net, x, gamma, beta = Net(14), floats(2, 12, 3, 5, dtype=dtype), floats(12), floats(12, seed=1)
    to_given = (0, 2, 3, 1) if is_last else (0, 1, 2, 3)
    attributes = {"groups": 3, "activation": activation, "channels_last": is_last, "domain": "com.microsoft"}
    y = net.GroupNorm(net.Neg(net.feed(-x.transpose(to_given))), gamma, beta, **attributes, outputs=["y"])
    assert_verified(converters.convert(net.save(tmp_path / "m.onnx", y), target, tmp_path / "out"))
    groups = x.reshape(2, 3, -1).astype(float)
    normal = (groups - groups.mean(-1, keepdims=True)) / np.sqrt(groups.var(-1, keepdims=True) + 1e-5)
    expected = normal.reshape(x.shape) * gamma[:, None, None] + beta[:, None, None]
    expected = expected / (1 + np.exp(-expected)) if activation else expected
    actual = converters.run(tmp_path / "out", net.feeds)["y"]
    np.testing.assert_allclose(actual, expected.transpose(to_given), atol=1e-5 if dtype is np.float32 else 1e-2)


@pytest.mark.parametrize(("padding", "kernel", "sides"), [(1, 3, (8, 18)), (1, 4, (8, 18)), (2, 3, (9, 18))])
def test_mediapipes_transposed_convolution_equals_xnnpacks(padding, kernel, sides, tmp_path):
    net = Tflite()
    operands = net.input("x", [1, 4, 6, 3]), net.weights(2, kernel, kernel, 3), net.weights(2)
    y = net.op("Convolution2DTransposeBias", *operands, name="y", custom=True)
    net.graph.operators[0].customOptions = list(struct.pack("<3i", padding, 3, 2))
    net.graph.tensors[y.index].shape, net.kernels = [1, *sides, 2], OpResolverType.BUILTIN
    assert_verified(converters.convert(net.save(tmp_path / "m.tflite", y, runs=False), "tosa", tmp_path / "out"))
    np.testing.assert_allclose(converters.run(tmp_path / "out", net.inputs)["y"], net.expected()["y"], atol=1e-5)


def test_jaxs_argument_names_are_kept_and_an_earlier_bundle_still_verifies(tmp_path):
    def predict(params, unused, image):
        return image * params["w"]

    exported = jax.export.export(jax.jit(predict), platforms=["cpu", "cuda"])({"w": floats(3)}, floats(2), floats(3))
    (model := tmp_path / "model.jax").write_bytes(exported.serialize())
    report = converters.convert(model, "stablehlo", out := tmp_path / "out")
    assert [one.name for one in report.inputs] == ["params['w']", "input_1", "image"]
    # An earlier release numbered them, and wrote no manifest.
    for number, one in enumerate(report.inputs):
        one.name = f"input_{number}"
    report.artifacts = [one for one in report.artifacts if one.name != "manifest.json"]
    report.save(out)
    (out / "manifest.json").unlink()
    assert_verified(recheck(model, out, tmp_path / "again"))


def field(number, content):
    return bytes([number << 3 | 2, len(content)]) + content


GRAPH_DEF = field(1, field(1, b"x") + field(2, b"Placeholder"))
FOREIGN = {
    "saved_model.pb": (b"\x08\x01" + field(2, field(1, field(4, b"serve")) + field(2, GRAPH_DEF)), "--saved-model"),
    "frozen.pb": (GRAPH_DEF, "--graphdef"),
    "model.pte": (b"\x24\0\0\0ET12" + bytes(40), "torch.export.save"),
    "model.onnx": (b"Entry not found", "curl --fail"),
    "gated.onnx": (b'{"error":"Repository not found"}', "Repository not found"),
    "model.keras": (["metadata.json", "config.json", "model.weights.h5"], "keras.saving.load_model"),
    "saved.zip": (["export/saved_model.pb", "export/variables/variables.index"], "--saved-model"),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_another_frameworks_file_is_named_with_the_line_that_converts_it(name, tmp_path):
    content, said = FOREIGN[name]
    if isinstance(content, bytes):
        (tmp_path / "upload").write_bytes(content)
    else:
        with zipfile.ZipFile(tmp_path / "upload", "w") as archive:
            for member in content:
                archive.writestr(member, "{}")
    report = converters.convert(tmp_path / "upload", "tosa", tmp_path / "out")
    assert codes(report) == ["unsupported_format"] and said in str(report.errors[0])


def test_the_container_that_qualcomms_compiler_writes_is_named(example, tmp_path):
    converters.convert(example, "hexagon", tmp_path / "qnn", backend="qnn", verify=False)
    assert "(.dlc)" in converters.convert(tmp_path / "qnn/model.dlc", "tosa", tmp_path / "out").errors[0].message
