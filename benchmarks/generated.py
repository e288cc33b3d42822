"""The larger models: ViT-base with Google's weights, a long chain, and 2.5 GB of dense layers."""

from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

from tests.support.models import Net


def vit_base(path: Path) -> Path:
    weights, net = load_file(hf_hub_download("google/vit-base-patch16-224", "model.safetensors")), Net(opset=17)

    def dense(x, name):
        return net.Add(net.MatMul(x, weights[f"{name}.weight"].T), weights[f"{name}.bias"])

    def norm(x, name):
        return net.LayerNormalization(x, weights[f"{name}.weight"], weights[f"{name}.bias"], epsilon=1e-12)

    def heads(x, name, perm):
        return net.Transpose(net.Reshape(dense(x, name), [1, 197, 12, 64]), perm=perm)

    patches = (weights[f"vit.embeddings.patch_embeddings.projection.{part}"] for part in ("weight", "bias"))
    x = net.Conv(net.input("image", [1, 3, 224, 224]), *patches, kernel_shape=[16, 16], strides=[16, 16])
    x = net.Transpose(net.Reshape(x, [1, 768, 196]), perm=[0, 2, 1])
    x = net.Add(
        net.Concat(weights["vit.embeddings.cls_token"], x, axis=1), weights["vit.embeddings.position_embeddings"]
    )
    for layer in (f"vit.encoder.layer.{n}" for n in range(12)):
        y, part = norm(x, f"{layer}.layernorm_before"), f"{layer}.attention.attention"
        scores = net.MatMul(heads(y, f"{part}.query", [0, 2, 1, 3]), heads(y, f"{part}.key", [0, 2, 3, 1]))
        y = net.MatMul(net.Softmax(net.Mul(scores, np.float32(1 / 8))), heads(y, f"{part}.value", [0, 2, 1, 3]))
        y = net.Reshape(net.Transpose(y, perm=[0, 2, 1, 3]), [1, 197, 768])
        x = net.Add(x, dense(y, f"{layer}.attention.output.dense"))
        y = dense(norm(x, f"{layer}.layernorm_after"), f"{layer}.intermediate.dense")
        y = net.Mul(net.Mul(y, net.Add(net.Erf(net.Div(y, np.float32(2**0.5))), np.float32(1))), np.float32(0.5))
        x = net.Add(x, dense(y, f"{layer}.output.dense"))
    first = net.Reshape(net.Slice(norm(x, "vit.layernorm"), [0], [1], [1]), [1, 768])
    net.Gemm(first, weights["classifier.weight"], weights["classifier.bias"], transB=1, outputs=["logits"])
    return net.save(path, ("logits", np.float32, [1, 1000]))


def _save(path: Path, nodes: list, weights: list, shape: list[int]) -> Path:
    edges = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)] for name in ("x", nodes[-1].output[0]))
    graph = helper.make_graph(nodes, path.stem, *edges, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


def chain(path: Path, length: int) -> Path:
    """Writes a chain of elementwise nodes. Two in three have a constant of their own, and nothing cancels."""
    random, nodes, weights = np.random.default_rng(0), [], []
    for n in range(length):
        op, inputs = ("Mul", "Add", "Tanh")[n % 3], [f"t{n - 1}" if n else "x"]
        if op != "Tanh":
            values = random.uniform(*((0.8, 1.2) if op == "Mul" else (-0.3, 0.3)), 16)
            weights.append(numpy_helper.from_array(values.astype(np.float32), f"c{n}"))
            inputs.append(f"c{n}")
        nodes.append(helper.make_node(op, inputs, [f"t{n}"], f"node{n}"))
    return _save(path, nodes, weights, [4, 16])


def large(path: Path, layers: int = 37, width: int = 4112) -> Path:
    """Writes residual dense layers, with 2.5 GB of weights in a file beside the model."""
    random, nodes, weights, x = np.random.default_rng(0), [], [], "x"
    with (data := path.with_suffix(".data")).open("wb") as file:
        for n in range(layers):
            matrix = (random.random((width, width), np.float32) - 0.5) / np.float32(width**0.5)
            weights.append(tensor := TensorProto(name=f"w{n}", data_type=TensorProto.FLOAT, dims=matrix.shape))
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in {"location": data.name, "offset": file.tell(), "length": matrix.nbytes}.items():
                tensor.external_data.add(key=key, value=str(value))
            matrix.tofile(file)
            nodes += [
                helper.make_node("MatMul", [x, f"w{n}"], [f"m{n}"], f"dense{n}"),
                helper.make_node("Relu", [f"m{n}"], [f"r{n}"], f"relu{n}"),
                helper.make_node("Add", [x, f"r{n}"], [x := f"x{n}"], f"add{n}"),
            ]
    return _save(path, nodes, weights, [4, width])
