"""Decides which values get a buffer. Every other op is computed inside the loop nest of its user.

An op is fused when its user asks for each of its elements once, so fusion never repeats work. That puts
elementwise and index-only ops into their neighbours, and a convolution into the activation after it.
"""

import math
from collections.abc import Container

from converters.ir import Graph, Trait, Value, ops
from converters.ir.symbols import (
    static,
)
from converters.loops.formulas import formula
from converters.loops.routines import call

_LONGEST_CHAIN = 48  # Keeps functions readable, and lowering within Python's recursion limit.
_FREE_VIEWS = (ops.reshape, ops.broadcast)
_SEVERAL_PASSES = (ops.pool, ops.softmax, ops.layer_norm, ops.rms_norm, ops.cumulative, ops.scatter, formula)
_ALWAYS_STORED = (call, ops.scatter, ops.write_cache, ops.while_, ops.if_, ops.get_result)


def is_product(op: Value) -> bool:
    return op.prim in (ops.conv, ops.matmul, ops.project, ops.project_by_expert) or "multiply_adds" in op.attrs


def work_of(op: Value) -> int:
    """Estimates an op's work: multiply-adds for a convolution or matmul, and elements touched for any other op."""
    if op.prim is call:
        return work_of(op.attrs["routine"].meaning)
    if "multiply_adds" in op.attrs:
        return int(op.attrs["multiply_adds"])
    if op.prim is ops.quantized:
        return max(map(work_of, op.attrs["body"].ops), default=op.static_size)
    if (work := ops.multiply_adds(op)) is not None:
        return static(work)
    if op.prim is ops.write_cache:
        return 2 * op.operands[1].static_size
    if op.prim is ops.gather:  # Only the selected rows of an embedding are read.
        return op.static_size
    if "window" in op.attrs:
        return op.static_size * math.prod(op.attrs["window"].sizes)
    if op.regions or op.prim is ops.get_result:  # The ops inside the regions are counted instead.
        return 0
    return 0 if op.is_constant or op.prim in _FREE_VIEWS else max(x.static_size for x in (op, *op.operands[:1]))


def _reads_again(user: Value, operand: Value) -> bool:
    if Trait.ELEMENTWISE in user.prim.traits or user.prim is ops.broadcast:
        return operand.size < user.size
    if user.prim is ops.gather:
        return operand is user.operands[0] or operand.size < user.size
    return is_product(user) or user.prim in _SEVERAL_PASSES or user.operands.count(operand) > 1


def _needs_address(user: Value, operand: Value) -> bool:
    """True if the operand must be in memory, as a routine's argument or as a value that a region captures.

    A loop's initial state needs no address, because it is copied anyway.
    """
    if user.prim is ops.while_:
        return operand in ops.state_and_captures(user.operands, user.regions[1])[1]
    return user.prim in (call, ops.if_)


def buffered_values(
    graph: Graph, cheap: Container[Value] = (), apart: Container[Value] = (), read_once: Container[Value] = ()
) -> set[Value]:
    """Returns the values that get a buffer.

    `cheap` values are recomputed at each use, and those `apart` never fuse. The users of a value in `read_once` take
    different parts of it.
    """
    buffered: set[Value] = set()
    read_again: set[Value] = set()
    addressed: set[Value] = set()  # Only a reshape leaves an address valid.
    chain: dict[Value, int] = {}
    # Maps a value to the root of its elementwise expression. Users in one expression share the computed element.
    expression: dict[Value, Value] = {}
    for op in reversed(graph.ops):
        users = graph.users[op]
        fused_users = [user for user in users if user not in buffered]
        is_shared = (
            all(Trait.ELEMENTWISE in user.prim.traits for user in users)
            and len({expression[user] for user in users}) == 1
        )
        if (
            (len(users) > 1 and not is_shared and op not in read_once)
            or any(_reads_again(user, op) for user in users)
            or not read_again.isdisjoint(fused_users)
        ):
            read_again.add(op)
        if any(_needs_address(user, op) for user in users) or not addressed.isdisjoint(fused_users):
            addressed.add(op)
        chain[op] = 1 + max((chain[user] for user in fused_users), default=0)
        needs_buffer = (op in read_again and op.prim not in _FREE_VIEWS and op not in cheap) or (
            op in addressed and op.prim is not ops.reshape
        )
        is_kept = graph.is_output(op) or op.prim in _ALWAYS_STORED or op in apart
        if not op.is_constant and (needs_buffer or is_kept or chain[op] > _LONGEST_CHAIN):
            buffered.add(op)
        expression[op] = expression[users[0]] if is_shared and op not in buffered else op
    return buffered
