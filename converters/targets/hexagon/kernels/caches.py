"""Plans the kernels that write the KV cache and attend over it. They share its layout, so neither may decline."""

from converters.ir import Value, ops
from converters.ir.types import ceil_divide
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
    queries, cache, position, count = op.operands
    (tokens, heads, width), context = queries.static_shape, cache.static_shape[0]
    sizes = {"tokens": tokens, "heads": heads, "shared_heads": ops.shared_heads(op), "width": width, "context": context}
    sizes |= {"window": op.attrs["reach"], **{name: float_bits(op.attrs[name]) for name in ("scale", "softcap")}}
    operands = {"queries": queries, "cache": cache, "position": position, "count": count}
    return Plan("hvx_attention", op, operands, lambda _: sizes, (context // LANES + ceil_divide(width, LANES)) * VECTOR)
