"""If, Loop and Scan."""

from collections.abc import Sequence
from typing import Any

from converters.diagnostics import Code, NodeError
from converters.importers.onnx.registry import NodeInfo, Subgraph, axis_in, onnx_op
from converters.ir import Value, constant, ops
from converters.ir.builder import uniform_value
from converters.ir.types import BOOL, I32, I64, highest, require

_SHORT = 4  # Written out, so that loops which only compute shapes fold away.
_LONGEST_UNROLLED = 4096
_ERRORS = NodeError, ValueError, TypeError, AttributeError


@onnx_op("If")
def if_(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Any]:
    if condition.is_constant:
        return then_branch() if condition.array.item() else else_branch()
    # Ops have no effects, so running both branches is right, if slower.
    condition = condition.reshape(())
    pairs = list(zip(then_branch(only_if=condition), else_branch(only_if=~condition), strict=True))
    if not all(isinstance(a, Value) and isinstance(b, Value) and a.type == b.type for a, b in pairs):
        hint = "Make the condition a constant, or give both branches tensors of the same shapes."
        raise NodeError("its output shape depends on its condition", hint, Code.DYNAMIC_OPERAND)
    return [ops.select(condition, a, b) for a, b in pairs]


class _Loop:
    def __init__(self, most: Value | None, condition: Value | None, first: Sequence[Any], body: Subgraph) -> None:
        self.most, self.first, self.body = most, first, body
        self.has_condition = condition is not None  # Without one, the standard ignores the body's too.
        self.starts = constant(True) if condition is None else condition.reshape(())
        self.count = None if most is None else uniform_value(most)

    def step(self, number: Value, state: Sequence[Any], trial: bool = False) -> tuple[Value, list[Any]]:
        goes_on, *results = self.body(number.astype(I64), constant(True), *state, trial=trial)
        return goes_on.reshape(()) if self.has_condition else constant(True), results

    def written_out(self, limit: int) -> list[Any] | None:
        """For a body that uses its number as a shape, changes its state's shapes, or holds sequences."""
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
        return [*state, *map(ops.stack, zip(*rows, strict=True))]

    def rolled(self, node: NodeInfo, trial: bool) -> list[Value]:
        if not all(isinstance(x, Value) for x in self.first):
            raise _open_ended("it carries a sequence")
        if self.body.outputs > len(self.first) + 1:
            return self._stacking(node, trial)

        def may_run(now: list[Value]) -> Value:
            # Both branches of an If are computed, and a loop in the one that is not taken must still end.
            return now[1] & node.reached if limit is None else now[1] & node.reached & (now[0] < limit)

        def body(now: list[Value]) -> list[Value]:
            goes_on, state = self.step(now[0], now[2:], trial)
            if [x.type for x in state] != [x.type for x in self.first]:
                raise _open_ended("its state changes shape")
            return [now[0] + 1, goes_on, *state]

        limit = None if self.most is None else ops.clip(self.most.reshape(()), 0, highest(I32)).astype(I32)
        return ops.while_loop(node.new_loop(), [constant(0, I32), self.starts, *self.first], may_run, body)[2:]

    def _stacking(self, node: NodeInfo, trial: bool) -> list[Value]:
        def step(number: Value, state: Sequence[Value]) -> list[Value]:
            goes_on, results = self.step(number, state, trial)
            if not uniform_value(goes_on):
                raise _open_ended("it has scan outputs")
            return results

        length = None if self.most is None else ops.known_sizes(self.most)
        if length is None or length.item() >= highest(I32) or not self.starts.is_constant:
            raise _open_ended("it has scan outputs")
        return ops.scan(node.new_loop(), max(length.item(), 0) if self.starts.array else 0, self.first, step)


def _open_ended(cause: str) -> NodeError:
    reason = (
        f"{cause}, so its output shape depends on how often it runs, which is not known or over {_LONGEST_UNROLLED}"
    )
    return NodeError(
        reason, "Give it a constant trip count, and no condition that depends on data.", Code.DYNAMIC_OPERAND
    )


@onnx_op("Loop")
def loop(
    most: Value | None = None, condition: Value | None = None, *first: Any, body: Subgraph, node: NodeInfo
) -> list[Any]:
    require(most is not None or condition is not None, "it has neither a trip count nor a condition, and never ends")
    it = _Loop(most, None if condition is None else condition.astype(BOOL), first, body)
    if (results := it.written_out(_SHORT)) is not None:
        return results
    try:
        return it.rolled(node, trial=True)
    except _ERRORS:
        return it.written_out(_LONGEST_UNROLLED) or it.rolled(node, trial=False)


@onnx_op("Scan", since=9)
def scan(
    *operands: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    node: NodeInfo,
) -> list[Value]:
    require(0 < num_scan_inputs <= len(operands), f"it has no {num_scan_inputs} inputs to scan")
    first, scanned = operands[:-num_scan_inputs], operands[-num_scan_inputs:]

    def by_tensor(
        tensors: Sequence[Value], axes: Sequence[int], back: Sequence[int]
    ) -> list[tuple[Value, int, list[int]]]:
        listed = zip(tensors, axes or [0] * len(tensors), back or [0] * len(tensors), strict=True)
        return [(x, axis_in(axis, x.rank), [0] * bool(is_reversed)) for x, axis, is_reversed in listed]

    inputs = by_tensor(scanned, scan_input_axes, scan_input_directions)
    rows = [ops.reverse(ops.move_axis(x, axis, 0), axes=flipped) for x, axis, flipped in inputs]
    require(len({x.shape[0] for x in rows}) == 1, "the scanned inputs differ in length")

    def step(number: Value, state: Sequence[Value]) -> list[Value]:
        return body(*state, *(ops.gather(x, number, axis=0) for x in rows))

    results = ops.scan(node.new_loop(), rows[0].shape[0], first, step)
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
    node: NodeInfo,
) -> list[Value]:
    """In opset 8 every operand has a batch axis."""
    if lengths is not None:
        raise NodeError("sequence_lens is not supported", "Export the model at opset 9 or later.")

    def one(number: Value, _: Sequence[Value]) -> list[Value]:
        items = (ops.gather(x, number, axis=0) for x in operands)
        return scan(*items, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions, node=node)

    return ops.scan(node.new_loop(), operands[0].shape[0], [], one)
