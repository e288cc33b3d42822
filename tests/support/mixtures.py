"""Mixtures of experts with seeded weights, as onnxruntime-genai's builder and PyTorch's exporter write them."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Mixture:
    experts: int = 4
    k: int = 2
    inner: int = 96
    bits: int | None = None
    block: int = 0  # 0 gives each row one scale.
    activation: str = "swiglu"
    fusion: int = 1
    has_third: bool = False
    has_biases: bool = True
    has_zeros: bool = False
    has_router_weights: bool = False
    is_written_out: bool = False
    attributes: dict = field(default_factory=dict)


def _layer(shape, random, outputs, depth):
    """Its weights with their scales and its bias, and its zero points."""
    rows = shape.experts, outputs
    bias = random.standard_normal(rows, np.float32) / 4 if shape.has_biases else ""
    if shape.bits is None:
        return [random.standard_normal((*rows, depth), np.float32) / np.float32(np.sqrt(depth)), bias], ""
    blocks = [depth // shape.block] if shape.block else []
    scales = random.standard_normal((*rows, *blocks), np.float32) * np.float32(3 / 2**shape.bits / np.sqrt(depth))
    zeros = random.integers(0, 256, (*rows, -(-blocks[0] * shape.bits // 8)), np.uint8) if shape.has_zeros else ""
    return [random.integers(0, 256, (*rows, depth * shape.bits // 8), np.uint8), scales, bias], zeros


def _written_out(net, x, logits, hidden, shape, random):
    """The first layer's matrices are on the left, as in Mixtral, and the second's on the right, as in gpt-oss."""
    (first, _), (last, bias) = (_layer(shape, random, *x)[0] for x in ((shape.inner, hidden), (hidden, shape.inner)))
    weights, chosen = net.TopK(net.Softmax(logits), [shape.k], outputs=2)
    chosen = net.Reshape(chosen, [-1])
    rows = net.Reshape(net.Tile(net.Reshape(x, [-1, 1, hidden]), [1, shape.k, 1]), [-1, hidden, 1])
    inner = net.Reshape(net.Relu(net.MatMul(net.Gather(first, chosen), rows)), [-1, 1, shape.inner])
    results = net.MatMul(inner, net.Gather(last.swapaxes(1, 2).copy(), chosen))
    results = net.Reshape(net.Add(net.Squeeze(results, [1]), net.Gather(bias, chosen)), [-1, shape.k, hidden])
    return net.Reshape(net.ReduceSum(net.Mul(results, net.Unsqueeze(weights, [2])), [1]), net.Shape(x))


def mixture_of_experts(net, x, logits, hidden, shape, random):
    if shape.is_written_out:
        return _written_out(net, x, logits, hidden, shape, random)
    sizes = [(shape.inner * (2 if shape.fusion else 1), hidden), (hidden, shape.inner), (shape.inner, hidden)]
    layers = [_layer(shape, random, *pair) for pair in sizes[: 2 + shape.has_third]]
    inputs = [part for parts, _ in layers for part in parts]
    attributes = {"k": shape.k, "activation_type": shape.activation, "swiglu_fusion": shape.fusion, **shape.attributes}
    if shape.bits is None:
        return net.MoE(x, logits, *inputs, **attributes, domain="com.microsoft")
    inputs = [*inputs, "", "", ""][:9] + [*(zeros for _, zeros in layers), ""][:3]
    inputs += [net.Sigmoid(logits)] if shape.has_router_weights else []
    attributes |= {"expert_weight_bits": shape.bits} | ({"block_size": shape.block} if shape.block else {})
    return net.QMoE(x, logits, *inputs, **attributes, domain="com.microsoft")
