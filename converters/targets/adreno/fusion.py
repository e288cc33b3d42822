"""Decides which ops share a kernel.

A kernel is built around at most one *anchor*: an op with a schedule of its own, such as a convolution. The
elementwise ops after it run on its results before they are stored.
"""

import math
from collections.abc import Callable, Mapping

from converters.ir import Graph, Trait, Value, ops
from converters.ir.types import F32, is_float
from converters.loops.formulas import formula
from converters.loops.fusion import buffered_values, is_product
from converters.targets.adreno.fuse_attention import fused_attention
from converters.targets.adreno.storage import LANES

IsAnchor = Callable[[Value], bool]

_CHEAP_CHAIN = 6
_LIGHT = (ops.reshape, ops.transpose, ops.slice_, ops.concat, ops.add, ops.subtract, ops.multiply, ops.negate)


def _is_elementwise(op: Value) -> bool:
    return Trait.ELEMENTWISE in op.prim.traits


def _is_view(op: Value) -> bool:
    """True if the op can be read in place. A slice qualifies if it keeps texels whole."""
    if op.prim is ops.slice_:
        return bool(op.attrs["strides"][-1] == 1 and op.attrs["starts"][-1] % LANES == 0)
    return op.prim in (ops.transpose, ops.reshape)


def keeps_zeros(op: Value) -> bool:
    """True for a clamp that leaves a convolution's padding as it is."""
    return op.prim is ops.clamp and bool(op.attrs["low"] <= 0 <= op.attrs["high"])


def _keeps_texels(op: Value) -> bool:
    return _is_view(op) and (op.prim is not ops.transpose or op.attrs["perm"][-1] == op.rank - 1)


def _is_light(op: Value) -> bool:
    """True if an element costs one load, and at most one operation with a constant."""
    is_with_constant = op.prim in (ops.add, ops.subtract, ops.multiply) and any(x.is_constant for x in op.operands)
    return is_with_constant or (Trait.MOVEMENT in op.prim.traits and op.prim is not ops.gather)


def _sampler_operands(graph: Graph) -> set[Value]:
    """Returns the views of a sampler's image, and the light ops that give its coordinates."""
    images, points = set[Value](), set[Value]()
    for op in reversed(graph.ops):
        users = graph.users[op]
        if _keeps_texels(op) and all(x in images or (x.prim is formula and x.operands[0] is op) for x in users):
            images.add(op)
        elif _is_light(op) and all(x in points or (x.prim is formula and x.operands[0] is not op) for x in users):
            points.add(op)
    return images | points


def _is_prologue(op: Value, graph: Graph) -> bool:
    """True for a ReLU, or a gate on the channels, that a convolution can apply as it reads its input."""
    users = graph.users[op]
    if op.dtype != F32 or len(users) != 1 or users[0].prim is not ops.conv or users[0].operands.index(op):
        return False
    if keeps_zeros(op):  # Where it is its operand's only user, it runs in that operand's kernel.
        return not graph.has_one_use(op.operands[0])
    if op.prim is not ops.multiply or users[0].attrs["window"] != ops.Window.plain((1,) * (op.rank - 2)):
        return False
    gate, image = sorted(op.operands, key=lambda x: x.static_size)
    return math.prod(gate.static_shape[1:-1]) == 1 < gate.size < image.size and not graph.has_one_use(image)


def _is_only_cut_up(op: Value, graph: Graph) -> bool:
    """True for a move whose users are slices that together read no more than it has, as in a roll."""
    users = graph.users[op]
    is_move = op.prim in (ops.concat, ops.slice_, ops.pad) and all(user.prim is ops.slice_ for user in users)
    return is_move and len(users) == 2 and sum(user.static_size for user in users) <= op.static_size


def _cheap_values(graph: Graph, has_prologues: bool) -> set[Value]:
    """Returns the values that cost less to recompute at each use than a launch and a trip through memory."""
    of_weights: set[Value] = set()  # Dequantizing 8-bit weights ahead of their use would store them as floats.
    for op in graph.ops:
        if op.is_constant or (op.prim.traits != Trait.NONE and of_weights.issuperset(op.operands)):
            of_weights.add(op)
    cheap, indices, views = set[Value](), dict[Value, int](), set[Value]()
    for op in reversed(graph.ops):
        users = graph.users[op]
        if op in of_weights and all(is_product(user) or user.prim is ops.gather or user in cheap for user in users):
            cheap.add(op)
        elif _is_view(op) and all(user.prim in (ops.matmul, fused_attention) or user in views for user in users):
            views.add(op)
        elif _is_elementwise(op) and not any(is_float(x.dtype) for x in op.operands):
            only_indexes = all(
                u in indices or u.prim is ops.block_rows or (u.prim is ops.gather and u.operands[0] is not op)
                for u in users
            )
            depth = 1 + max((indices.get(user, 0) for user in users), default=0)
            if only_indexes and depth <= _CHEAP_CHAIN:
                indices[op] = depth
        is_part = op.prim is ops.slice_ and not graph.has_one_use(op.operands[0]) and all(map(_is_elementwise, users))
        if is_part or (has_prologues and _is_prologue(op, graph)):
            cheap.add(op)
    in_decoders = _rotary_ops(graph) | _embedding_of_one_token(graph) | _positions(graph)
    return cheap | views | indices.keys() | in_decoders | _sampler_operands(graph)


def _positions(graph: Graph) -> set[Value]:
    """Returns the few integer ops on a decoder's position and count, which each kernel can repeat."""
    if not any(op.prim is ops.cached_attention for op in graph.ops):
        return set()
    depths = {x: 0 for name, x in graph.inputs.items() if x.size == 1 and name not in graph.outputs}  # State changes.
    for op in graph.ops:
        is_light = (_is_elementwise(op) or op.prim is ops.reshape) and op.size == 1 and not is_float(op.dtype)
        if is_light and all(x.is_constant or depths.get(x, _CHEAP_CHAIN) < _CHEAP_CHAIN for x in op.operands):
            depths[op] = 1 + max(depths.get(x, 0) for x in op.operands)
    return set(depths)


def _embedding_of_one_token(graph: Graph) -> set[Value]:
    """Returns the lookups, and their sum, that start a decoder's token. Its first layer reads the tables in place."""
    looked_up, found = set[Value](), set[Value]()
    for op in (op for op in graph.ops if op.rank and op.size == op.shape[-1] and is_float(op.dtype)):
        is_lookup = op.prim is ops.block_rows or (op.prim is ops.gather and op.operands[0].is_constant)
        is_light = op.prim in (ops.reshape, ops.convert, ops.add, ops.multiply)
        if is_lookup or (is_light and all(x in looked_up or x.is_constant for x in op.operands)):
            looked_up.add(op)
    for op in reversed(graph.ops):
        if op in looked_up and any(user in found or user.prim is ops.project for user in graph.users[op]):
            found.add(op)
    return found


def _rotary_ops(graph: Graph) -> set[Value]:
    """Returns the ops that apply the rotary embedding. Fused, it reads each element twice, which beats a launch."""
    found: set[Value] = set()
    for op in reversed(graph.ops):
        users = graph.users[op]
        is_light = op.prim in _LIGHT and is_float(op.dtype) and not graph.is_output(op)
        if is_light and all(user in found or user.prim in (ops.write_cache, ops.cached_attention) for user in users):
            found.add(op)
    return found


def _limit_arguments(graph: Graph, buffered: set[Value], most: int) -> None:
    reads: dict[Value, set[Value]] = {}
    for op in graph.ops:
        parts = {x: {x} if x in buffered or not x.operands else reads[x] for x in op.operands}
        if len(set().union(*parts.values())) > most:
            buffered.update(x for x, part in parts.items() if len(part) > 1)
            parts = {x: {x} if x in buffered else part for x, part in parts.items()}
        reads[op] = set().union(*parts.values())


def _best_cut(anchor: Value, graph: Graph, fed: Mapping[Value, set[Value]]) -> Value:
    """Chooses where to store an anchor's result before it meets another anchor: the last of the narrowest values."""
    best = op = anchor
    while len(users := graph.users[op]) == 1 and fed.get(users[0]) == {anchor}:
        op = users[0]
        best = op if op.dtype.itemsize <= best.dtype.itemsize else best
    return best


def kernel_results(graph: Graph, is_anchor: IsAnchor, most_arguments: int, has_prologues: bool) -> set[Value]:
    """Returns the values that are stored, each of which is the result of one kernel."""
    cut_up = {op for op in graph.ops if _is_only_cut_up(op, graph)}
    buffered = buffered_values(graph, _cheap_values(graph, has_prologues), read_once=cut_up)
    _limit_arguments(graph, buffered, most_arguments)
    place = {op: number for number, op in enumerate(graph.ops)}
    fed: dict[Value, set[Value]] = {}  # The anchors that a value's kernel would have to run.
    cut: set[Value] = set()
    for op in graph.ops:
        sources = {x: fed.get(x, set()) - cut for x in op.operands if x not in buffered}
        fused = {x: anchors for x, anchors in sources.items() if anchors}
        if not _is_elementwise(op) or any(x.shape != op.shape for x in fused):
            buffered.update(fused)
            fed[op] = {op} if is_anchor(op) else set()
            continue
        anchors = sorted(set().union(*fused.values()), key=place.__getitem__)
        buffered.update(_best_cut(anchor, graph, fed) for anchor in anchors[:-1])
        cut.update(anchors[:-1])
        fed[op] = set(anchors[-1:])
    return buffered


def anchor_of(result: Value, is_stored: Callable[[Value], bool], is_anchor: IsAnchor) -> Value | None:
    pending, seen = [result], {result}
    while pending:
        if is_anchor(op := pending.pop()):
            return op
        if _is_elementwise(op):
            pending += (fresh := [x for x in dict.fromkeys(op.operands) if x not in seen and not is_stored(x)])
            seen.update(fresh)
    return None
