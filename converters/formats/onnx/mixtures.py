"""Restates the MoE and QMoE nodes that ONNX Runtime's CPU kernels refuse or round, in forms that they compute."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from converters.formats.onnx.functions import Expansion, expand_nodes

SPARSE_MIXER_MARGIN = 0.02  # Twice Phi-MoE's router jitter, which is no attribute.
_FAR_BELOW = -1e4  # A logit whose share is zero, in float16 too.
# The inputs that hold each layer's weights, scales, bias and zero points.
_PLACES = {"MoE": ((2, 3), (4, 5), (6, 7)), "QMoE": ((2, 3, 4, 11), (5, 6, 7, 12), (8, 9, 10, 13))}
_INPUTS = 15


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {x.name: helper.get_attribute_value(x) for x in node.attribute}


def _bits(given: Mapping[str, Any]) -> list[int]:
    return [given.get(f"fc{n}_expert_weight_bits", given.get("expert_weight_bits", 4)) for n in (1, 2, 3)]


def _is_gated_apart(node: onnx.NodeProto) -> bool:
    given, has_third = _attributes(node), any(node.input[_PLACES[node.op_type][2][0] :][:1])
    activation = given.get("activation_type")
    return (activation == b"silu" and has_third) or (activation == b"swiglu" and given.get("swiglu_fusion") != 1)


def _rounds_activations(node: onnx.NodeProto) -> bool:
    """True for blocks of 2 or 8 bits, whose kernels take int8 activations."""
    given = _attributes(node)
    return node.op_type == "QMoE" and given.get("block_size", 0) > 0 and set(_bits(given)[:2]) != {4}


def is_restated_mixture(node: onnx.NodeProto) -> bool:
    if node.domain != "com.microsoft" or node.op_type not in _PLACES:
        return False
    return _is_gated_apart(node) or _rounds_activations(node) or bool(_attributes(node).get("use_sparse_mixer"))


def _interleaved(new: Expansion, gate: str, linear: str) -> str:
    """Interleaves the rows of two layers. If `linear` is absent, `gate` holds the rows of one after the other's."""
    rest = new.add("Slice", new.add("Shape", gate), new.known([2]), new.known([3]))

    def reshaped(x: str, *sizes: int) -> str:
        return new.add("Reshape", x, new.add("Concat", new.known(sizes), rest, axis=0))

    if linear:
        return reshaped(new.add("Concat", reshaped(gate, 0, -1, 1), reshaped(linear, 0, -1, 1), axis=2), 0, -1)
    halves = reshaped(gate, 0, 2, -1)
    return _interleaved(new, *(new.add("Gather", halves, new.known(half), axis=1) for half in range(2)))


def _with_one_gated_layer(new: Expansion, node: onnx.NodeProto, inputs: list[str], given: dict[str, Any]) -> None:
    first, _, third = _PLACES[node.op_type]
    for own, other in zip(first, third, strict=True):
        inputs[own], inputs[other] = inputs[own] and _interleaved(new, inputs[own], inputs[other]), ""
    if given["activation_type"] == b"silu":
        given |= {"activation_alpha": 1.0, "activation_beta": 0.0, "swiglu_limit": math.inf}
    given |= {"activation_type": "swiglu", "swiglu_fusion": 1}


def _sparse_mixer(new: Expansion, logits: str) -> tuple[str, str]:
    """Returns logits whose softmax is in proportion to the sparse mixer's two weights, and the sum of those."""
    never, margin = new.known(-math.inf, np.float32), new.known(SPARSE_MIXER_MARGIN, np.float32)
    remaining, restated, weights = logits, new.known(_FAR_BELOW, np.float32), []
    for _ in range(2):
        best = new.add("ArgMax", remaining, axis=1)
        peak = new.add("GatherElements", remaining, best, axis=1)
        gap = new.add("Div", new.add("Sub", peak, logits), new.add("Max", new.add("Abs", logits), peak))
        shares = new.add("Softmax", new.add("Where", new.add("Greater", gap, margin), never, remaining), axis=1)
        weights.append(new.add("GatherElements", shares, best, axis=1))
        is_best = new.add("Cast", new.add("Hardmax", remaining, axis=1), to=TensorProto.BOOL)
        restated = new.add("Where", is_best, new.add("Log", weights[-1]), restated)
        remaining = new.add("Where", is_best, never, remaining)
    return restated, new.add("Add", *weights)


def _dequantized(new: Expansion, names: Sequence[str], bits: int, size: int, element_type: int) -> str:
    packed, scales, _, zeros = names
    fields = new.known(np.arange(256)[:, None] >> np.arange(0, 8, bits) & 2**bits - 1, np.float32)

    def by_block(x: str, size: int) -> str:
        return new.add("Reshape", x, new.known([0, 0, -1, size]))

    def unpacked(x: str, size: int) -> str:
        return by_block(new.add("Gather", fields, new.add("Cast", x, to=TensorProto.INT32)), size)

    scales, zero = by_block(new.add("Cast", scales, to=TensorProto.FLOAT), 1), new.known(2 ** (bits - 1), np.float32)
    if zeros:  # A row's last byte may have spare fields.
        zero = new.add("Slice", unpacked(zeros, 1), new.known([0] * 4), new.add("Shape", scales))
    weights = new.add("Mul", new.add("Sub", unpacked(packed, size), zero), scales)
    return new.add("Cast", new.add("Reshape", weights, new.known([0, 0, -1])), to=element_type)


def _restated(node: onnx.NodeProto, element_type: int) -> list[onnx.NodeProto]:
    new, given, op_type = Expansion(node), _attributes(node), node.op_type
    inputs, total = [*node.input, *[""] * _INPUTS][:_INPUTS], ""
    if _is_gated_apart(node):
        _with_one_gated_layer(new, node, inputs, given)
    if given.pop("use_sparse_mixer", 0):
        logits, total = _sparse_mixer(new, new.add("Cast", inputs[1], to=TensorProto.FLOAT))
        inputs[1], given["normalize_routing_weights"] = new.add("Cast", logits, to=element_type), 1
    if _rounds_activations(node) and not inputs[-1]:
        layers = [[inputs[place] for place in places] for places in _PLACES[op_type][:2]]
        floats = [
            (_dequantized(new, names, bits, given["block_size"], element_type), names[2])
            for names, bits in zip(layers, _bits(given), strict=False)
        ]
        op_type, inputs = "MoE", [*inputs[:2], *floats[0], *floats[1]]
        given = {name: x for name, x in given.items() if name == "k" or name.startswith(("activation", "swiglu"))}
        given["normalize_routing_weights"] = 1
    while not inputs[-1]:
        inputs.pop()
    mixed = new.add(op_type, *inputs, domain=node.domain, **given)
    if total:
        shape = new.add("Shape", mixed)
        by_token = new.add("Concat", new.add("Slice", shape, new.known([0]), new.known([-1])), new.known([1]), axis=0)
        new.add("Mul", mixed, new.add("Reshape", new.add("Cast", total, to=element_type), by_token))
    return new.finished()


def restate_mixtures(model: onnx.ModelProto) -> None:
    """Interleaves a separate gate, writes the sparse mixer in standard operators, and dequantizes some blocks."""
    expand_nodes(model, is_restated_mixture, _restated)
