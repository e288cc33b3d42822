"""Finds which branches and loop bodies a sample runs, and whether its loops end."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

from converters.ir import Array, Graph, Value, ops
from converters.ir.graph import in_order
from converters.ir.interpreter import interpret
from converters.report import Unexercised

MOST_ITERATIONS, MOST_SECONDS = 5000, 20

Place = tuple[Value, int]  # A loop or a conditional, and the number of one of its regions.


class EndlessLoop(Exception):
    pass


def is_open_ended(op: Value) -> bool:
    """True for a loop whose trip count depends on the model's inputs."""
    if op.prim is not ops.while_:
        return False
    condition, body = op.regions
    following = list(body.outputs.values())

    def read_by(region: Graph, roots: list[Value]) -> set[int]:
        used = set(in_order(roots))
        return {number for number, x in enumerate(region.inputs.values()) if x in used}

    deciding = read_by(condition, list(condition.outputs.values()))
    while more := read_by(body, [following[n] for n in deciding if n < len(following)]) - deciding:
        deciding |= more
    return not all(op.operands[number].is_constant for number in deciding)


class LoopBudget:
    """Limits the iterations and the time of one interpretation. Loops with a constant trip count are exempt."""

    def __init__(self, graph: Graph) -> None:
        self._open_ended = set(filter(is_open_ended, graph.all_ops))
        self._iterations, self._deadline = 0, time.monotonic() + MOST_SECONDS

    def spend(self, op: Value, region: int) -> None:
        if op in self._open_ended and region == 1:
            self._iterations += 1
            if self._iterations > MOST_ITERATIONS or time.monotonic() > self._deadline:
                raise EndlessLoop(op)


def _places(graph_ops: list[Value]) -> Iterator[Place]:
    for op in graph_ops:
        if op.prim is ops.if_:
            yield from ((op, 0), (op, 1))
        elif is_open_ended(op):
            yield op, 1


class Coverage:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.places = list(_places(graph.all_ops))
        self.has_open_ended_loops = any(op.prim is ops.while_ for op, _ in self.places)

    @cached_property
    def deciding(self) -> Graph:
        """The smallest subgraph that tells which regions run. For a flat conditional, that is its condition."""
        graph, roots = self._graph, {}
        for number, op in enumerate(graph.ops):
            if is_open_ended(op) or any(any(_places(region.all_ops)) for region in op.regions):
                roots[str(number)] = graph.users[op][0]
            elif op.prim is ops.if_:
                roots[str(number)] = op.operands[0]
        return Graph(graph.inputs, roots)

    def reached_by(self, sample: Mapping[str, Array]) -> set[Place]:
        """Returns the regions that a sample runs. Raises EndlessLoop."""
        reached: set[Place] = set()
        self._run(sample, reached)
        return reached.intersection(self.places)

    def _run(self, sample: Mapping[str, Array], reached: set[Place]) -> None:
        budget = LoopBudget(self._graph)

        def enter(op: Value, region: int) -> None:
            reached.add((op, region))
            budget.spend(op, region)

        for name, result in interpret(self.deciding, sample, enter=enter).items():
            op = self._graph.ops[int(name)]
            if op.prim is ops.if_ and self.deciding.outputs[name] is op.operands[0]:
                reached.add((op, 0 if result else 1))

    def reached_by_any(self, samples: Sequence[Mapping[str, Array]]) -> set[Place]:
        """Returns the regions that any sample runs. A sample that exceeds the loop budget counts as far as it got."""
        reached: set[Place] = set()
        for sample in samples:
            if not reached.issuperset(self.places):
                with suppress(EndlessLoop):
                    self._run(sample, reached)
        return reached

    def unexercised(self, samples: Sequence[Mapping[str, Array]]) -> list[Unexercised]:
        reached, found = self.reached_by_any(samples), {}
        for op, region in self.places:
            if (op, region) not in reached and op.origins:
                part = "body" if op.prim is ops.while_ else "else" if region else "then"
                origin = op.origins[0]
                found[origin, part] = Unexercised.model_validate({"node": origin.node, "op": origin.op, "part": part})
        return list(found.values())
