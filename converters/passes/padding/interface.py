"""The padded graph as a whole, with the tensors that carry the sizes in and out."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import converters.passes.padding.rules  # noqa: F401  (fills the table)
from converters.ir import DType, Graph, Origin, TensorType, Value, constant, ops, parameter
from converters.ir.builder import building
from converters.ir.symbols import Constraint, Size, Symbols
from converters.ir.types import I32, Scalar
from converters.passes.padding.padder import Padder
from converters.passes.padding.tiers import TieredSegment, pad_in_tiers, stages_of
from converters.passes.poison import poisoned_unless
from converters.report import OpenDimension, Padding


@dataclass(frozen=True)
class Measure:
    """A size that the data decides."""

    count: Value  # An int32 scalar.
    origin: Origin


def unused_name(name: str, taken: Container[str]) -> str:
    return unused_name(f"{name}_", taken) if name in taken else name


def _open_sizes(tensors: Mapping[str, Value]) -> list[Size]:
    return list(dict.fromkeys(size for x in tensors.values() for size in x.shape if isinstance(size, Size)))


@dataclass(frozen=True)
class OpenGraph:
    """A graph all of whose open dimensions have bounds."""

    graph: Graph
    symbols: Symbols
    measures: Mapping[str, Measure]

    @cached_property
    def input_sizes(self) -> list[Size]:
        return _open_sizes(self.graph.inputs)

    @cached_property
    def output_sizes(self) -> list[Size]:
        return _open_sizes(self.graph.outputs)

    @cached_property
    def _given(self) -> Value:
        return parameter(TensorType(I32, (len(self.input_sizes),)))

    @cached_property
    def _stated(self) -> dict[Size, Value]:
        """What the caller says each size of the inputs is."""
        with building():
            return {size: self._given[n : n + 1].reshape(()) for n, size in enumerate(self.input_sizes)}

    @cached_property
    def _counts(self) -> dict[str, Value]:
        given = {size.names[0]: x for size, x in self._stated.items() if size.terms == {(size.names[0],): 1}}
        return given | {name: measure.count for name, measure in self.measures.items()}

    @cached_property
    def _constraints(self) -> list[Constraint]:
        return self.symbols.constraints

    @cached_property
    def stages(self) -> list[TieredSegment]:
        given = [name for name in self._counts if name not in self.measures]
        return stages_of(list(self.graph.outputs.values()), self._counts, given, self.symbols.ranges)

    @cached_property
    def described(self) -> Padding:
        taken, ranges = {*self.graph.inputs, *self.graph.outputs}, self.symbols.ranges

        def dimension(name: str, least: int, most: int, node: str | None = None) -> OpenDimension:
            return OpenDimension(name=name, least=max(least, 0), most=most, node=node)

        return Padding(
            sizes=unused_name("sizes", taken) if self.input_sizes else None,
            output_sizes=unused_name("output_sizes", taken) if self.output_sizes else None,
            checks=unused_name("checks", taken),
            input_dimensions=[dimension(size.label, *size.bounds()) for size in self.input_sizes],
            output_dimensions=[dimension(size.label, *size.bounds()) for size in self.output_sizes],
            measured=[dimension(name, *ranges[name], x.origin.node) for name, x in self.measures.items()],
            constraints=[*(f"{size.label} is as stated" for size in self.input_sizes), *map(str, self._constraints)],
        )

    def padded(self, in_tiers: bool, poison: Callable[[DType], Scalar]) -> Graph:
        """Outputs are zero beyond their extents, and poison if a check fails. Raises NeedsStaticShape."""
        pad, names, outputs = Padder(self.symbols.ranges, self._counts), self.described, self.graph.outputs
        inputs = {
            name: parameter(TensorType(x.dtype, pad.capacities(x.shape))) for name, x in self.graph.inputs.items()
        }
        pad.padded |= {self.graph.inputs[name]: x for name, x in inputs.items()} | {self._given: self._given}
        with building():
            if in_tiers:
                pad_in_tiers(pad, self.stages, list(outputs.values()), self._counts)
            results = {name: pad.zeroed(x) for name, x in outputs.items()}
            if names.output_sizes:
                results[names.output_sizes] = ops.stack([pad.extent(size) for size in self.output_sizes])
            checks = ops.stack(self._checks(pad))
            most = [*(dimension.most for dimension in names.measured), *[0] * len(names.constraints)]
            holds = ops.reduce(checks <= constant(most, I32), kind="min", axes=[0]).reshape(())
            results = {name: poisoned_unless(holds, x, poison(x.dtype)) for name, x in results.items()}
            results[names.checks] = checks
        return Graph(inputs | ({names.sizes: self._given} if names.sizes else {}), results)

    def _checks(self, pad: Padder) -> Sequence[Value]:
        """Each measured size as the data asks for it, and then 1 for each constraint that is broken."""
        broken = [~ops.equal(pad(stated), pad.extent(size)) for size, stated in self._stated.items()]
        for constraint in self._constraints:
            slack = Padder(self.symbols.declared, self._counts, pad).extent(constraint.slack)
            broken.append(~ops.equal(slack, 0) if constraint.is_equality else slack < 0)
        return [*(pad(x.count) for x in self.measures.values()), *(x.astype(I32) for x in broken)]
