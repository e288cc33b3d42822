"""Pads a whole graph, and adds the tensors that carry the true sizes in and out."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import converters.passes.padding.rules  # noqa: F401  (fills the table)
from converters.ir import DType, Graph, Module, TensorType, Value, constant, ops, parameter
from converters.ir.builder import building, credited_to, primitive
from converters.ir.module import MAIN, counts_of, own_outputs
from converters.ir.symbols import Constraint, Ranges, Size, Symbols, most_of, size_at
from converters.ir.types import I32, Scalar
from converters.manifest import OpenDimension, Padding
from converters.passes import PassContext
from converters.passes.interface import describe_padded
from converters.passes.padding.padder import Padder, fitted
from converters.passes.padding.tiers import Tier, TieredSegment, Tiering, pad_in_tiers, segments_of, with_capacities
from converters.passes.poison import poisoned_unless
from converters.passes.quantized_lowering.sink import sink_dequantize


@primitive(lambda x: x)
def known_size(x: Value) -> TensorType:
    """Hides a constant size from folding, so that a conditional on it keeps both branches."""
    return x.type


known_size.worth_folding = lambda *_: False


def unused_name(name: str, taken: Container[str]) -> str:
    return unused_name(f"{name}_", taken) if name in taken else name


def _open_sizes(tensors: Mapping[str, Value]) -> list[Size]:
    return list(dict.fromkeys(size for x in tensors.values() for size in x.shape if isinstance(size, Size)))


@dataclass(frozen=True)
class OpenGraph:
    """A module of one entry point, all of whose open dimensions have bounds."""

    module: Module
    fixed: Mapping[str, int] | None = None  # The sizes of the inputs, if only data-dependent ones are to be padded.
    tier: Tier | None = None  # Capacities below the bounds.

    @cached_property
    def graph(self) -> Graph:
        return Graph(self.module.main.inputs, own_outputs(self.module.main))

    @property
    def symbols(self) -> Symbols:
        return self.module.symbols

    @cached_property
    def ranges(self) -> Ranges:
        ranges = with_capacities(self.symbols.ranges, self.tier or {})
        return {**ranges, **{name: (size, size) for name, size in (self.fixed or {}).items()}}

    @cached_property
    def input_sizes(self) -> list[Size]:
        return _open_sizes(self.graph.inputs) if self.fixed is None else []

    @cached_property
    def output_sizes(self) -> list[Size]:
        return _open_sizes(self.graph.outputs)

    @cached_property
    def _given(self) -> Value:
        return parameter(TensorType(I32, (len(self.input_sizes),)))

    @cached_property
    def _stated(self) -> dict[Size, Value]:
        """The scalar in which the caller passes each open size of the inputs."""
        with building():
            return {size: self._given[n : n + 1].reshape(()) for n, size in enumerate(self.input_sizes)}

    @cached_property
    def _counts(self) -> dict[str, Value]:
        given = {size.names[0]: x for size, x in self._stated.items() if size.terms == {(size.names[0],): 1}}
        given |= {name: known_size(constant(size, I32)) for name, size in (self.fixed or {}).items()}
        return given | counts_of(self.module.main)

    @cached_property
    def _constraints(self) -> list[Constraint]:
        return self.symbols.constraints

    @cached_property
    def segments(self) -> list[TieredSegment]:
        given = [name for name in self._counts if name not in self.module.measures]
        return segments_of(list(self.graph.outputs.values()), self._counts, given, self.ranges)

    @cached_property
    def described(self) -> Padding:
        taken, ranges = {*self.graph.inputs, *self.graph.outputs}, self.ranges

        def dimension(name: str, least: int, most: int, node: str | None = None) -> OpenDimension:
            return OpenDimension(name=name, least=max(least, 0), most=most, node=node)

        return Padding(
            sizes=unused_name("sizes", taken) if self.input_sizes else None,
            output_sizes=unused_name("output_sizes", taken) if self.output_sizes else None,
            checks=unused_name("checks", taken),
            input_dimensions=[dimension(size.label, *size.bounds()) for size in self.input_sizes],
            output_dimensions=[dimension(size.label, *size.bounds()) for size in self.output_sizes],
            measured=[dimension(name, *ranges[name], origin.node) for name, origin in self.module.measures.items()],
            constraints=[*(f"{size.label} is as stated" for size in self.input_sizes), *map(str, self._constraints)],
        )

    def padded(self, in_tiers: bool, poison: Callable[[DType], Scalar], integer_edges: bool = False) -> Graph:
        """Builds the padded graph. Outputs are zero beyond their extents, and poisoned if a check fails.

        With `integer_edges`, both are applied before an output's dequantize, which a later pass drops.
        Raises NeedsStaticShape.
        """
        pad, names, outputs = Padder(self.ranges, self._counts), self.described, self.graph.outputs
        inputs = {name: parameter(self._input_type(x, pad)) for name, x in self.graph.inputs.items()}
        with building():
            pad.padded |= {x: fitted(inputs[name], pad.capacities(x.shape)) for name, x in self.graph.inputs.items()}
            pad.padded[self._given] = self._given
            quantized = {name: x for name, x in outputs.items() if integer_edges and x.prim is ops.dequantize}
            outputs = {name: x.operands[0] if name in quantized else x for name, x in outputs.items()}
            if in_tiers:
                pad_in_tiers(pad, self.segments, list(outputs.values()), self._counts)
            zeros = {name: pad(x.operands[2]) for name, x in quantized.items()}
            results = {name: pad.zeroed(x, zeros.get(name, 0)) for name, x in outputs.items()}
            if names.output_sizes:
                results[names.output_sizes] = ops.stack([pad.extent(size) for size in self.output_sizes])
            checks = ops.stack(self._checks(pad))
            most = [*(dimension.most for dimension in names.measured), *[0] * len(names.constraints)]
            holds = ops.reduce(checks <= constant(most, I32), kind="min", axes=[0]).reshape(())
            results = {name: poisoned_unless(holds, x, poison(x.dtype)) for name, x in results.items()}
            for name, x in quantized.items():
                with credited_to(x):
                    results[name] = pad.same_op(x, results[name])
            results[names.checks] = checks
        return Graph(inputs | ({names.sizes: self._given} if names.sizes else {}), results)

    def _input_type(self, x: Value, pad: Padder) -> TensorType:
        fixed = self.fixed
        return TensorType(
            x.dtype, pad.capacities(x.shape) if fixed is None else tuple(size_at(n, fixed) for n in x.shape)
        )

    def _checks(self, pad: Padder) -> Sequence[Value]:
        """Returns each data-dependent size before clamping, and then 1 for each constraint that is broken."""
        broken = [~ops.equal(pad(stated), pad.extent(size)) for size, stated in self._stated.items()]
        for constraint in self._constraints:
            slack = Padder(self.symbols.declared, self._counts, pad).extent(constraint.slack)
            broken.append(~ops.equal(slack, 0) if constraint.is_equality else slack < 0)
        return [*map(pad, counts_of(self.module.main).values()), *(x.astype(I32) for x in broken)]


def pad_sizes(
    module: Module, context: PassContext, tiering: Tiering, poison: Callable[[DType], Scalar], integer_edges: bool
) -> Module:
    """Gives every open dimension its bound as a static size, and adds the tensors that carry the true sizes."""
    context.stop_on_errors()  # A refused node has no rule for padding.
    if integer_edges:  # An output's dequantize must be its last op, also where a transpose or a reshape follows it.
        module = module.map(sink_dequantize)
    opened, manifest = OpenGraph(module), context.manifest
    manifest.padding = padding = opened.described
    # A caller can choose among entry points only by the sizes of the inputs, which shape the second segment.
    segments = opened.segments if tiering == "branches" else opened.segments[1:2] if tiering == "entries" else []
    padding.tiers = [dict(x) for segment in segments if len(segment.tiers) > 1 for x in segment.tiers]
    graph = opened.padded(tiering == "branches" and bool(padding.tiers), poison, integer_edges)
    manifest.inputs = describe_padded(manifest.inputs, opened.graph.inputs, graph.inputs)
    manifest.outputs = describe_padded(manifest.outputs, opened.graph.outputs, graph.outputs)
    manifest.constraints = list(map(str, module.symbols.constraints))
    entries, capacities = {}, {}
    for tier in padding.tiers[:-1] if tiering == "entries" else ():
        smaller, name = OpenGraph(module, tier=tier), ", ".join(f"{x} ≤ {most}" for x, most in tier.items())
        entries[name] = smaller.padded(False, poison, integer_edges)
        capacities[name] = {size.label: most_of(size, smaller.ranges) for size in smaller.input_sizes}
    return Module(entries | {MAIN: graph}, tiers=capacities)
