"""Plans the kernels that write the KV cache and attend over it. They share its layout, so neither may decline."""

import numpy as np

from converters.ir import Value, constant, ops
from converters.ir.types import F32, ceil_divide
from converters.targets.hexagon.kernels.projection import LANES, float_bits
from converters.targets.hexagon.kernels.record import VECTOR, Plan


def write_cache(op: Value) -> Plan:
    """Plans an in-place update, so the kernel takes the cache only as its output."""
    cache, keys, values, position, count = op.operands
    tokens, heads, width = keys.static_shape
    sizes = {"tokens": tokens, "shared_heads": heads, "width": width, "context": cache.static_shape[0]}
    operands = {"keys": keys, "values": values, "position": position, "count": count}
    return Plan("hvx_write_cache", op, operands, lambda _: sizes)


def attention(op: Value) -> Plan:
    (queries, cache, position, count), (bias, sinks) = op.operands[:4], ops.bias_and_sinks(op.operands[4:])
    (tokens, heads, width), context = queries.static_shape, cache.static_shape[0]
    sizes = {"tokens": tokens, "heads": heads, "shared_heads": ops.shared_heads(op), "width": width, "context": context}
    sizes |= {"window": op.attrs["reach"], **{name: float_bits(op.attrs[name]) for name in ("scale", "softcap")}}
    # The kernel reads whole vectors of the bias.
    table = constant([0], F32) if bias is None else ops.pad_axis(bias, 1, 0, LANES, 0)
    sizes |= {"is_causal": int(op.attrs["is_causal"]), "distances": 0 if bias is None else table.static_shape[1]}
    operands = {"queries": queries, "cache": cache, "position": position, "count": count, "bias": table}
    operands["sinks"] = constant([-np.inf] * heads, F32) if sinks is None else sinks
    return Plan("hvx_attention", op, operands, lambda _: sizes, (context // LANES + ceil_divide(width, LANES)) * VECTOR)
