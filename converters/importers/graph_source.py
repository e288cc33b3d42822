"""An imported graph as a source, for taking apart a model whose own format has no names to cut at."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from converters.diagnostics import Diagnostic
from converters.engines.reference import Arrays, Reference
from converters.importers.signature import DeclaredInput
from converters.importers.source import Cut, LayeredSource, SourceNode, computed_name
from converters.ir import Array, Graph, TensorType, Value, parameter
from converters.ir.builder import building, credited_to
from converters.ir.graph import in_order
from converters.ir.interpreter import interpret
from converters.ir.rewrite import substituted


class GraphSource(LayeredSource):
    def __init__(self, graph: Graph) -> None:
        self._graph, self.outputs, self.operators = graph, list(graph.outputs), graph.op_counts()
        self.inputs = [DeclaredInput(name, x.dtype, x.static_shape) for name, x in graph.inputs.items()]
        self.references = [Reference("the imported graph, interpreted", self._interpret)]

    def _interpret(self, samples: Sequence[Arrays]) -> list[dict[str, Array]]:
        return [interpret(self._graph, inputs) for inputs in samples]

    def import_graph(self, types: Mapping[str, TensorType]) -> tuple[Graph | None, list[Diagnostic]]:
        return self._graph, []

    @cached_property
    def _names(self) -> dict[Value, str]:
        """Of the values that leave their source op. Inner ones are numbered as in the import's IR."""
        graph = self._graph
        names = {
            op: f"%{number}"
            for number, op in enumerate(graph.ops)
            if op.origins and not (op.is_constant or op.regions)
            if any(user.origins != op.origins for user in graph.users[op])
        }
        return names | {x: name for name, x in (*reversed([*graph.outputs.items()]), *graph.inputs.items())}

    @cached_property
    def values(self) -> Mapping[str, Value]:
        return {name: value for value, name in self._names.items()}

    @cached_property
    def nodes(self) -> Sequence[SourceNode]:
        names, found = self._names, []
        for op in (op for op in self._graph.ops if op in names and op.origins):
            reads = [names[x] for x in in_order(op.operands, stop=names.__contains__) if x in names]
            found.append(SourceNode(op.origins[0].node, op.origins[0].op, reads, [names[op]], op.origins[0].role))
        return found

    def part(self, cut: Cut) -> "GraphSource":
        fresh = {self.values[name]: parameter(self.values[name].type) for name in cut.inputs}
        with building():
            outputs = substituted([self.values[name] for name in cut.outputs], fresh)
        used = set(in_order(outputs))
        inputs = {self._names[old]: x for old, x in fresh.items()} | dict(self._graph.inputs)
        inputs = {name: x for name, x in inputs.items() if x in used}
        return GraphSource(Graph(inputs, dict(zip(cut.outputs, outputs, strict=True))))

    def unchained(self, names: Sequence[str]) -> "GraphSource":
        fresh = {self.values[name]: parameter(self.values[name].type) for name in names}
        outputs = {}
        with building():
            operands = [x for op in fresh for x in op.operands]
            new = dict(zip(operands, substituted(operands, fresh), strict=True))
            for name, op in zip(names, fresh, strict=True):
                with credited_to(op):
                    outputs[computed_name(name)] = op.with_operands(*(new[x] for x in op.operands))
            others = {name: x for name, x in self._graph.outputs.items() if name not in names}
            outputs |= zip(others, substituted(list(others.values()), fresh), strict=True)
        return GraphSource(Graph({**self._graph.inputs, **dict(zip(names, fresh.values(), strict=True))}, outputs))
