"""Small ONNX models, built for tests."""

import itertools

import numpy as np
import onnx
from onnx import helper, numpy_helper


def floats(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def integers(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max, shape, dtype, endpoint=True)


class Net:
    """`net.Relu(x)` adds a node and returns its output's name. Arrays and lists become initializers."""

    def __init__(self, opset=21, prefix=""):
        self.opset, self.prefix, self._bodies = opset, prefix, itertools.count()
        self.nodes, self.inputs, self.weights, self.feeds, self.functions = [], [], [], {}, []

    def input(self, name, shape, dtype=np.float32):
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
        return name

    def feed(self, array, name=None):
        """An input, with the sample to run it on."""
        name = self.input(name or f"x{len(self.inputs)}", array.shape, array.dtype)
        self.feeds[name] = np.asarray(array)
        return name

    def weight(self, data):
        tensor = data if isinstance(data, onnx.TensorProto) else numpy_helper.from_array(np.asarray(data))
        tensor.name = f"{self.prefix}w{len(self.weights)}"
        self.weights.append(tensor)
        return tensor.name

    def body(self, *inputs):
        """A net for a subgraph, whose names can't clash with this one's. Inputs are (dtype, shape)."""
        inner = Net(self.opset, f"{self.prefix}body{next(self._bodies)}_")
        return inner, *(inner.input(f"{inner.prefix}{n}", shape, dtype) for n, (dtype, shape) in enumerate(inputs))

    def graph(self, *outputs):
        return self.model(*(self.Identity(output) for output in outputs)).graph

    def __getattr__(self, op):
        def add(*operands, outputs=1, name=None, **attributes):
            inputs = [x if isinstance(x, str) else self.weight(x) for x in operands]
            name = name or f"{self.prefix}{op.lower()}{len(self.nodes)}"
            results = [f"{name}_{i}" for i in range(outputs)] if isinstance(outputs, int) else outputs
            self.nodes.append(helper.make_node(op, inputs, results, name, **attributes))
            return results[0] if len(results) == 1 else results

        return add

    def model(self, *outputs):
        """Outputs are names, or (name, dtype, shape) where ONNX can't infer the type."""
        infos = [
            helper.make_empty_tensor_value_info(output)
            if isinstance(output, str)
            else helper.make_tensor_value_info(
                output[0], helper.np_dtype_to_tensor_dtype(np.dtype(output[1])), output[2]
            )
            for output in outputs
        ]
        domains = {node.domain for node in self.nodes} - {""}
        opsets = [
            helper.make_opsetid("", self.opset),
            *(helper.make_opsetid(domain, 1) for domain in sorted(domains)),
        ]
        graph = helper.make_graph(self.nodes, "test", self.inputs, infos, self.weights)
        return helper.make_model(graph, opset_imports=opsets, ir_version=10, functions=self.functions)

    def save(self, path, *outputs):
        onnx.save(self.model(*outputs), path)
        return path


def two_parts(folder):
    """Writes an encoder and a decoder, and returns the matrix that both hold."""
    folder.mkdir()
    shared, encoder, decoder = floats(192, 192) / np.float32(14), Net(), Net()
    encoder.save(folder / "encoder.onnx", encoder.MatMul(encoder.input("x", ["n", 192]), shared, outputs=["code"]))
    mixed = decoder.Add(decoder.MatMul(decoder.input("x", ["n", 192]), shared), decoder.input("memory", [3, 192]))
    decoder.save(folder / "decoder.onnx", decoder.Relu(mixed, outputs=["y"]))
    return shared
