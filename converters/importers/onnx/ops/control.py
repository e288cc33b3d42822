"""Imports If, Loop and Scan."""

from collections.abc import Sequence
from typing import Any

from converters.diagnostics import Code, NodeError
from converters.importers.context import REFUSALS
from converters.importers.onnx.registry import Subgraph, onnx_op
from converters.importers.operands import axis_in
from converters.ir import TensorType, Value, constant, ops
from converters.ir.builder import uniform_value
from converters.ir.symbols import (
    guard_at_least,
    guard_max,
)
from converters.ir.types import BOOL, I32, I64, highest, require

_SHORT = 4  # A loop this short is unrolled, so that loops which only compute shapes fold away.
_LONGEST_UNROLLED = 4096


@onnx_op("If")
def if_(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Any]:
    condition = condition.reshape(())
    if condition.is_constant:  # The branch may then return anything, including sequences.
        return then_branch() if condition.array.item() else else_branch()
    seen: list[list[TensorType]] = []

    def tensors_of(branch: Subgraph) -> list[Value]:
        results = branch()
        seen.append([x.type for x in results if isinstance(x, Value)])
        if len(seen[-1]) < len(results) or seen[-1] != seen[0]:
            hint = "Make the condition a constant, or give both branches tensors of the same shapes."
            raise NodeError("its output shape depends on its condition", hint, Code.DYNAMIC_OPERAND)
        return results

    return ops.conditional(condition, lambda: tensors_of(then_branch), lambda: tensors_of(else_branch))


class _Loop:
    def __init__(self, most: Value | None, condition: Value | None, first: Sequence[Any], body: Subgraph) -> None:
        self.most, self.first, self.body = most, first, body
        self.has_condition = condition is not None  # Without a condition input, the standard ignores the body's too.
        self.starts = constant(True) if condition is None else condition.reshape(())
        self.count = None if most is None else uniform_value(most)

    def step(self, number: Value, state: Sequence[Any], trial: bool = False) -> tuple[Value, list[Any]]:
        goes_on, *results = self.body(number.astype(I64), constant(True), *state, trial=trial)
        require(isinstance(goes_on, Value), "its body's condition is not a tensor")
        return goes_on.reshape(()) if self.has_condition else constant(True), results

    def written_out(self, limit: int) -> list[Any] | None:
        """Unrolls the loop, or returns None if it can't within `limit` iterations.

        A body needs that if it uses its counter in a shape, changes its state's shapes, or holds sequences.
        """
        if (self.most is not None and self.count is None) or ((self.count or 0) > limit and not self.has_condition):
            return None
        goes_on, state, parts = self.starts, self.first, len(self.first)
        rows: list[list[Value]] = []
        while goes_on.is_constant and goes_on.array and (self.count is None or len(rows) < self.count):
            if len(rows) == limit:
                return None
            goes_on, results = self.step(constant(len(rows), I64), state)
            state, rows = results[:parts], [*rows, results[parts:]]
        if not (goes_on.is_constant or len(rows) == self.count) or (not rows and self.body.outputs > parts + 1):
            return None
        require(all(isinstance(x, Value) for row in rows for x in row), "a scan output is not a tensor")
        return [*state, *map(ops.stack, zip(*rows, strict=True))]

    def rolled(self, trial: bool) -> list[Value]:
        if not all(isinstance(x, Value) for x in self.first):
            raise _open_ended("it carries a sequence")
        if self.body.outputs > len(self.first) + 1:
            return self._stacking(trial)

        def may_run(now: list[Value]) -> Value:
            return now[1] if limit is None else now[1] & (now[0] < limit)

        def body(now: list[Value]) -> list[Value]:
            goes_on, state = self.step(now[0], now[2:], trial)
            if [x.type for x in state if isinstance(x, Value)] != [x.type for x in self.first]:
                raise _open_ended("its state changes shape")
            return [now[0] + 1, goes_on, *state]

        limit = None if self.most is None else ops.clip(self.most.reshape(()), 0, highest(I32)).astype(I32)
        return ops.while_loop([constant(0, I32), self.starts, *self.first], may_run, body)[2:]

    def _stacking(self, trial: bool) -> list[Value]:
        def step(number: Value, state: Sequence[Value]) -> list[Value]:
            goes_on, results = self.step(number, state, trial)
            if not uniform_value(goes_on) or not all(isinstance(x, Value) for x in results):
                raise _open_ended("it has scan outputs")
            return results

        length = None if self.most is None else ops.known_sizes(self.most.reshape(()))
        if length is None or guard_at_least(length.item(), int(highest(I32))) or not self.starts.is_constant:
            raise _open_ended("it has scan outputs")
        return ops.scan(guard_max(length.item(), 0) if self.starts.array else 0, self.first, step)


def _open_ended(cause: str) -> NodeError:
    reason = (
        f"{cause}, so its output shape depends on how often it runs, which is not known or over {_LONGEST_UNROLLED}"
    )
    return NodeError(
        reason, "Give it a constant trip count, and no condition that depends on data.", Code.DYNAMIC_OPERAND
    )


@onnx_op("Loop")
def loop(most: Value | None = None, condition: Value | None = None, *first: Any, body: Subgraph) -> list[Any]:
    require(most is not None or condition is not None, "it has neither a trip count nor a condition, and never ends")
    require(body.outputs > len(first), "its body must return a condition and all of the loop's state")
    it = _Loop(most, None if condition is None else condition.astype(BOOL), first, body)
    if (results := it.written_out(_SHORT)) is not None:
        return results
    try:
        return it.rolled(trial=True)
    except REFUSALS:
        return it.written_out(_LONGEST_UNROLLED) or it.rolled(trial=False)


@onnx_op("Scan", since=9)
def scan(
    *operands: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    require(0 < num_scan_inputs <= len(operands), f"num_scan_inputs={num_scan_inputs} does not fit its inputs")
    first, scanned = operands[:-num_scan_inputs], operands[-num_scan_inputs:]

    def by_tensor(
        tensors: Sequence[Value], axes: Sequence[int], back: Sequence[int]
    ) -> list[tuple[Value, int, list[int]]]:
        require({len(axes), len(back)} <= {0, len(tensors)}, "it needs one axis and direction for each scanned tensor")
        listed = zip(tensors, axes or [0] * len(tensors), back or [0] * len(tensors), strict=True)
        return [(x, axis_in(axis, x.rank), [0] if is_reversed else []) for x, axis, is_reversed in listed]

    inputs = by_tensor(scanned, scan_input_axes, scan_input_directions)
    rows = [ops.reverse(ops.move_axis(x, axis, 0), axes=flipped) for x, axis, flipped in inputs]
    require(len({x.shape[0] for x in rows}) == 1, "the scanned inputs differ in length")

    def step(number: Value, state: Sequence[Value]) -> list[Value]:
        results = body(*state, *(ops.gather(x, number, axis=0) for x in rows))
        require(all(isinstance(x, Value) for x in results), "its body returns a value that is not a tensor")
        return results

    results = ops.scan(rows[0].shape[0], first, step)
    outputs = by_tensor(results[len(first) :], scan_output_axes, scan_output_directions)
    return [
        *results[: len(first)],
        *(ops.move_axis(ops.reverse(x, axes=flipped), 0, axis) for x, axis, flipped in outputs),
    ]


@onnx_op("Scan")
def batched_scan(
    lengths: Value | None,
    *operands: Value,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> list[Value]:
    """Imports the Scan of opset 8, in which every operand has a batch axis."""
    if lengths is not None:
        raise NodeError("sequence_lens is not supported", "Export the model at opset 9 or later.")
    require(operands and all(x.rank for x in operands), "its operands have no batch axis")

    def one(number: Value, _: Sequence[Value]) -> list[Value]:
        items = (ops.gather(x, number, axis=0) for x in operands)
        return scan(*items, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)

    return ops.scan(operands[0].shape[0], [], one)
