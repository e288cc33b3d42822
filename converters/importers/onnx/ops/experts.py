"""Imports ONNX Runtime's mixtures of experts, MoE and QMoE. Only the experts that a token chooses are computed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from converters.diagnostics import NodeError
from converters.formats.onnx.mixtures import SPARSE_MIXER_MARGIN
from converters.importers.onnx.registry import MICROSOFT, onnx_op
from converters.importers.operands import one_of
from converters.ir import Value, constant, ops
from converters.ir.symbols import guard_equal, product_of, static
from converters.ir.types import F32, U8, is_float, require

_FOR_CPUS = "Build the model for the CPU, with integer weights."


@dataclass(frozen=True)
class _Layer:
    """One dense layer of every expert."""

    matrix: Sequence[Value]
    bits: int | None
    experts: int
    depth: int  # Before it was padded to whole blocks.
    bias: Value | None

    def __call__(self, x: Value, chosen: Value) -> Value:
        require(guard_equal(x.shape[-1], self.depth), f"experts of depth {self.depth} can't take {x.shape[-1]} terms")
        padded = ops.pad_axis(x, 2, 0, ops.matrix_shape(self.matrix, self.bits)[1] - self.depth, 0)
        product = ops.expert_projection(padded, chosen, self.matrix, self.bits, self.experts)
        if self.bias is None:
            return product
        require(self.bias.shape == (self.experts, product.shape[-1]), f"the bias {self.bias.type} fits no experts")
        return product + ops.gather(self.bias, chosen, axis=0)


def _float_layer(weights: Value, bias: Value | None) -> _Layer:
    require(weights.rank == 3, f"the weights {weights.type} are not [experts, outputs, depth]")
    experts, _, depth = weights.static_shape
    return _Layer([weights.reshape((-1, depth))], None, experts, depth, bias)


def _packed_layer(packed: Value, scales: Value | None, zeros: Value | None, bias: Value | None, bits: int) -> _Layer:
    one_of("expert_weight_bits", bits, 2, 4, 8)
    if scales is None or not all(x is None or x.is_constant for x in (packed, scales, zeros)):
        raise NodeError("its weights, scales and zero points must be stored in the model", _FOR_CPUS)
    fits = packed.rank == 3 and packed.dtype == U8 and scales.rank in (2, 3) and scales.shape[:2] == packed.shape[:2]
    require(fits, f"the scales {scales.type} don't fit the weights {packed.type}")
    experts, rows, depth = (
        packed.static_shape[0],
        math.prod(packed.static_shape[:2]),
        packed.static_shape[2] * 8 // bits,
    )
    blocks = scales.static_size // rows
    require(depth % blocks == 0 and depth // blocks * bits % 8 == 0, f"{blocks} blocks don't fit a depth of {depth}")
    if zeros is None:
        zeros = ops.full((rows, blocks), 2 ** (bits - 1), U8)
    else:  # They are packed along their last axis, which is that of the outputs if a row has one scale.
        zeros = ops.unpack_fields(zeros, bits)[..., : scales.static_shape[-1]].reshape((rows, blocks))
    packed, spare = packed.reshape((rows, blocks, -1)), -(depth // blocks) % ops.BLOCK_MULTIPLE
    require(blocks == 1 or not spare, f"its blocks of {depth // blocks} are no multiple of {ops.BLOCK_MULTIPLE}")
    if spare or bits not in ops.BLOCK_BITS:
        fields, bits = ops.pad_axis(ops.unpack_fields(packed, bits), 2, 0, spare, 0), max(bits, 4)
        packed = constant(ops.pack_fields(fields.array, bits))
    return _Layer([packed, scales.reshape((rows, blocks)), zeros], bits, experts, depth, bias)


def _sparse_mixer(logits: Value, chosen: Value) -> Value:
    """Weighs each of Phi-MoE's two choices by a softmax over the experts that remain, and score nearly as high."""
    best, is_first = ops.take_along(logits, chosen, 1), ops.equal(ops.iota(logits.shape, 1), chosen[:, :1])
    weights = []
    for number in range(2):
        peak = best[:, number : number + 1]
        is_far = (peak - logits) / ops.maximum(abs(logits), peak) > SPARSE_MIXER_MARGIN
        shares = ops.select(is_far | is_first if number else is_far, 0, ops.exp(logits - peak))
        weights.append(1 / ops.sum_(shares, [1]))
    return ops.concat(*weights, axis=1)


def _routing(logits: Value, given: Value | None, k: int, normalizes: bool, is_sparse: bool) -> tuple[Value, Value]:
    """Returns each token's chosen experts, and their weights."""
    require(0 < k <= logits.shape[1] and (k == 2 or not is_sparse), f"it can't choose {k} of {logits.shape[1]} experts")
    chosen = ops.argsort(logits, axis=1, descending=True, count=k)
    if is_sparse:
        return chosen, _sparse_mixer(logits, chosen)
    if given is not None:
        weights = ops.take_along(given.reshape(logits.shape).astype(F32), chosen, 1)
        total = ops.sum_(weights, [1])
        return chosen, ops.select(ops.equal(total, 0), 0, weights / total) if normalizes else weights
    if normalizes:
        return chosen, ops.softmax(ops.take_along(logits, chosen, 1), axes=[1])
    return chosen, ops.take_along(ops.softmax(logits, axes=[1]), chosen, 1)


def _activated(x: Value, activation: str) -> Value:
    if activation == "gelu":
        return ops.gelu(x, approximate=True)
    return x * ops.sigmoid(x) if activation == "silu" else ops.relu(x) if activation == "relu" else x


def _mixture(
    x: Value,
    logits: Value,
    layers: Sequence[_Layer],
    router_weights: Value | None = None,
    *,
    k: int = 1,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,
) -> Value:
    one_of("activation_type", activation_type, "relu", "gelu", "silu", "identity", "swiglu")
    one_of("swiglu_fusion", swiglu_fusion, 0, 1, 2)
    one_of("swiglu_limit_after_activation", swiglu_limit_after_activation, 0)
    require(is_float(x.dtype) and x.rank in (2, 3) and logits.rank == 2, f"can't route {x.type} by {logits.type}")
    (first, last, *third), tokens = layers, product_of(x.shape[:-1])
    fits = guard_equal(logits.shape[0], tokens) and all(guard_equal(logits.shape[1], one.experts) for one in layers)
    require(fits, f"the router's {logits.type} does not fit {x.type} and {first.experts} experts")
    logits, rows = logits.reshape((tokens, first.experts)).astype(F32), x.reshape((tokens, 1, x.shape[-1]))
    chosen, weights = _routing(logits, router_weights, k, bool(normalize_routing_weights), bool(use_sparse_mixer))
    gate, linear = first(rows, chosen), third[0](rows, chosen) if third else None
    if activation_type != "swiglu":
        inner = _activated(gate, activation_type) * (1 if linear is None else linear)
    else:
        require(bool(swiglu_fusion) == (linear is None), "SwiGLU needs either swiglu_fusion or a third layer")
        if linear is None:
            half = static(gate.shape[-1]) // 2
            parts = (slice(0, None, 2), slice(1, None, 2)) if swiglu_fusion == 1 else (slice(half), slice(half, None))
            gate, linear = (gate[..., part] for part in parts)
        gate, linear = ops.clip(gate, -math.inf, swiglu_limit), ops.clip(linear, -swiglu_limit, swiglu_limit)
        inner = gate * ops.sigmoid(activation_alpha * gate) * (linear + activation_beta)
    results = last(inner, chosen).astype(F32) * weights.reshape((tokens, k, 1))
    return ops.sum_(results, [1]).astype(x.dtype).reshape(x.shape)


@onnx_op("MoE", domain=MICROSOFT, like=_mixture)
def mixture_of_experts(
    x: Value,
    logits: Value,
    weights1: Value,
    bias1: Value | None,
    weights2: Value,
    bias2: Value | None = None,
    weights3: Value | None = None,
    bias3: Value | None = None,
    **attributes: Any,
) -> Value:
    pairs = (weights1, bias1), (weights2, bias2), (weights3, bias3)
    return _mixture(x, logits, [_float_layer(one, bias) for one, bias in pairs if one is not None], **attributes)


@onnx_op("QMoE", domain=MICROSOFT, like=_mixture)
def quantized_mixture_of_experts(
    x: Value,
    logits: Value,
    *operands: Value | None,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    block_size: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    accuracy_level: int = 0,
    **attributes: Any,
) -> Value:
    """Takes the blocks' size from the scales' shape, and ignores `accuracy_level`, which only permits less precision.

    `operands` are the weights, scales and bias of three layers, their three zero points, and the routing weights.
    """
    if quant_type != "int" or weights_prepacked == 1 or any(one is not None for one in operands[13:]):
        raise NodeError("its weights are in a form for CUDA", _FOR_CPUS)
    given, layers = [*operands, *[None] * 13], []
    require(given[0] is not None and given[3] is not None, "it needs the weights of two layers")
    for number, bits in enumerate((fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits)):
        packed, scales, bias = given[3 * number : 3 * number + 3]
        if packed is not None:
            layers.append(_packed_layer(packed, scales, given[9 + number], bias, bits or expert_weight_bits))
    if given[12] is None:  # The CPU kernel takes the softmax of the chosen logits, whatever this attribute says.
        attributes["normalize_routing_weights"] = 1
    return _mixture(x, logits, layers, given[12], **attributes)
