"""The tuned kernels. Any other op is computed by the generic loop nest, one work item for each texel."""

import math

from converters.ir import Value, ops
from converters.ir.types import is_float
from converters.targets.adreno.fuse_attention import fused_attention
from converters.targets.adreno.kernel import Schedule
from converters.targets.adreno.schedules import attention, caches, ordering, products, projection, reductions
from converters.targets.adreno.storage import LANES, is_depthwise

_WORTH_A_GROUP = 16  # The shortest reduction that gets a work-group.

_ALWAYS = {
    fused_attention: Schedule("attention", attention.attention),
    ops.argsort: Schedule("sort", ordering.sort, by_texel=False),
    ops.cumulative: Schedule("prefix", ordering.prefix_totals, by_texel=False),
    ops.layer_norm: Schedule("layer_norm", reductions.layer_norm),
    ops.pool: Schedule("pool", reductions.pool),
    ops.project: Schedule("projection", projection.projection),
    ops.rms_norm: Schedule("rms_norm", reductions.rms_norm),
    ops.scatter: Schedule("scatter", ordering.scatter, by_texel=False),
    ops.softmax: Schedule("softmax", reductions.softmax),
    ops.write_cache: Schedule("write_cache", caches.write_cache, by_texel=False),
}


def schedule_for(op: Value) -> Schedule | None:
    if op.prim is ops.reduce:
        count = math.prod(op.operands[0].shape[axis] for axis in op.attrs["axes"])
        return Schedule("reduce", reductions.reduce) if count >= _WORTH_A_GROUP else None
    if op.prim is ops.cached_attention:
        return None if op.operands[0].static_shape[2] % LANES else Schedule("cached_attention", caches.attention)
    if op.prim is ops.project_by_expert:
        return (
            None if op.operands[0].static_shape[2] % ops.BLOCK_MULTIPLE else Schedule("experts", projection.projection)
        )
    if op.prim not in (ops.conv, ops.matmul):
        return _ALWAYS.get(op.prim)
    if not is_float(op.dtype) and not ops.is_byte(op.operands[0].dtype):
        return None
    if op.prim is ops.matmul:
        return Schedule("matmul", products.product)
    if is_depthwise(op):
        return Schedule("depthwise", products.product)
    # The four filters of a texel must read the same channels.
    shares_inputs = op.attrs["groups"] == 1 or op.shape[-1] // op.attrs["groups"] % LANES == 0
    return Schedule("conv", products.product) if shares_inputs else None
