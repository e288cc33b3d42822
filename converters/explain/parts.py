"""Finds where a model can be cut, and which node is behind each tensor."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cached_property

from converters.explain.attempt import Attempt
from converters.importers.source import Cut, CuttableSource, Source, SourceNode
from converters.ir import Array, Role, Value, ops
from converters.passes.decoder.entries import has_row_for_each_token
from converters.passes.decoder.lengths import affected_by_inputs

_HIGHEST_RANK = 6  # The highest rank that every target can return as an output.


def holder_of(name: str, known: Container[str | None]) -> str | None:
    """Returns the known node that is, or that contains, this one. A node may lie in a function or a subgraph."""
    while name and name not in known:
        name = name.rpartition("/")[0]
    return name or None


def inputs_of(part: Source, arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {one.name: arrays[one.name] for one in part.inputs}


class Parts:
    def __init__(self, whole: Attempt, source: CuttableSource) -> None:
        self.whole, self.source = whole, source
        self.producers = {name: node for node in source.nodes for name in node.gives}

    @property
    def of_the_file(self) -> "Parts":
        """The parts of the source file, which its own runtime can run. They may be coarser than the graph's."""
        file = self.whole.source
        return Parts(self.whole, file) if file is not self.source and isinstance(file, CuttableSource) else self

    def up_to(self, tensors: Sequence[str]) -> CuttableSource:
        """Returns a model with these outputs. A decoder keeps its own too, since it needs its logits and its cache."""
        usual = self.source.outputs if self.whole.decoder else ()
        return self.source.part(Cut(outputs=list(dict.fromkeys([*usual, *tensors]))))

    def _can_be_an_output(self, name: str, x: Value) -> bool:
        if decoder := self.whole.decoder:
            is_inner = name not in self.source.outputs and x in self._affected_by_tokens
            return name == decoder.logits or (is_inner and has_row_for_each_token(x, decoder.lengths))
        return not x.is_constant and x.rank <= _HIGHEST_RANK

    @cached_property
    def _affected_by_tokens(self) -> set[Value]:
        return affected_by_inputs(self.source.values.values())

    def first_after(self, value: Value) -> str | None:
        """Returns the first point that is computed from a value of the imported graph."""
        assert self.whole.module
        after = {value}
        for op in self.whole.module.main.ops:
            if not after.isdisjoint(op.operands):
                after.add(op)
        return next((name for name in self.points if self.source.values[name] in after), None)

    def _only_clamps(self, node: SourceNode) -> bool:
        """True for an activation that only clamps, and so is fused into the quantized op before it."""
        value = self.source.values.get(node.gives[0]) if node.gives and node.reads else None
        return (
            value is not None and value.prim is ops.clamp and value.operands[0] is self.source.values.get(node.reads[0])
        )

    @cached_property
    def points(self) -> dict[str, None]:
        """The tensors to inspect, in order. Those in a dequantize → op → quantize are skipped, so it stays fused."""
        readers, inner = defaultdict[str, list[SourceNode]](list), set[str]()

        def ends_in_quantize(reader: SourceNode) -> bool:
            return reader.role is Role.QUANTIZE or (self._only_clamps(reader) and reader.gives[0] in inner)

        for node in reversed(self.source.nodes):
            for name in node.gives:
                is_fused = node.role is Role.DEQUANTIZE or all(map(ends_in_quantize, readers[name]))
                if readers[name] and is_fused and name not in self.source.outputs:
                    inner.add(name)
            for name in node.reads:
                readers[name].append(node)
        values = ((name, self.source.values.get(name)) for name in self.producers if name not in inner)
        return {name: None for name, x in values if x is not None and self._can_be_an_output(name, x)}

    def behind(self, names: Iterable[str], through_points: bool) -> dict[str, None]:
        """Returns the tensors that these are computed from: all of them, or only up to the nearest points."""
        found: dict[str, None] = {}
        pending = [read for name in names if name in self.producers for read in self.producers[name].reads]
        while pending:
            if (name := pending.pop()) not in found:
                found[name] = None
                if name in self.producers and (through_points or name not in self.points):
                    pending += self.producers[name].reads
        return found

    def node_behind(self, name: str) -> SourceNode:
        """Returns the node that computed a tensor, looking past the quantize that ends a quantized op."""
        node = self.producers[name]
        while (
            (node.role is not Role.COMPUTE or self._only_clamps(node))
            and node.reads
            and node.reads[0] in self.producers
        ):
            earlier = self.producers[node.reads[0]]
            if earlier.role is Role.DEQUANTIZE or (node.reads[0] in self.points and node.role is not Role.DEQUANTIZE):
                break
            node = earlier
        return node
