"""A module as a source, for taking apart a model that has no file, or whose format has no names to cut at."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from converters.diagnostics import Code, ConversionError, Diagnostic, error
from converters.engines.reference import Arrays, Reference
from converters.importers.bound_model import BoundModel
from converters.importers.signature import DeclaredInput
from converters.importers.source import Cut, LayeredSource, SourceNode, computed_name
from converters.ir import Array, Graph, Module, TensorType, Value, parameter
from converters.ir.builder import building, credited_to
from converters.ir.graph import in_order
from converters.ir.interpreter import interpret
from converters.ir.module import own_outputs, with_outputs
from converters.ir.rewrite import substituted
from converters.ir.symbols import Size
from converters.passes.padding.binding import bind_sizes, sizes_in_shapes


class GraphSource(LayeredSource):
    module: Module

    def __init__(self, module: Module) -> None:
        self.module = replace(module, draws=())  # The graph computes its own random numbers from the seed.
        self._graph = graph = module.main
        self.outputs, self.operators = list(own_outputs(graph)), graph.op_counts()
        self.inputs = [
            DeclaredInput(name, x.dtype, tuple(size.label if isinstance(size, Size) else size for size in x.shape))
            for name, x in graph.inputs.items()
        ]
        self.references = [Reference("the imported graph, interpreted", lambda samples: list(map(self._run, samples)))]

    def _run(self, inputs: Arrays) -> dict[str, Array]:
        model = BoundModel.for_sample(self, self.module, inputs)
        return model.as_in_bundle(interpret(model.graph, inputs))

    def like(self, module: Module) -> "GraphSource":
        """Returns another module as a source of the same kind."""
        return GraphSource(module)

    def import_graph(self, types: Mapping[str, TensorType]) -> tuple[Graph | None, list[Diagnostic]]:
        return self._graph, []

    @cached_property
    def _names(self) -> dict[Value, str]:
        """The names of the values that leave their source op. Inner ones are numbered as in the import's IR."""
        graph = self._graph
        names = {
            op: f"%{number}"
            for number, op in enumerate(graph.ops)
            if op.origins and not (op.is_constant or op.regions)
            if any(user.origins != op.origins for user in graph.users[op])
        }
        return names | {x: name for name, x in (*reversed([*own_outputs(graph).items()]), *graph.inputs.items())}

    @cached_property
    def values(self) -> Mapping[str, Value]:
        return {name: value for value, name in self._names.items()} | own_outputs(self._graph)

    @cached_property
    def nodes(self) -> Sequence[SourceNode]:
        names, found = self._names, []
        for op in (op for op in self._graph.ops if op in names and op.origins):
            reads = [names[x] for x in in_order(op.operands, stop=names.__contains__) if x in names]
            found.append(SourceNode(op.origins[0].node, op.origins[0].op, reads, [names[op]], op.origins[0].role))
        return found

    def part(self, cut: Cut) -> "GraphSource":
        """A part with new inputs is static, at the sizes in `cut.types`. Any other keeps the open dimensions."""
        if self.module.is_open and not cut.inputs:
            outputs = {name: self.values[name] for name in cut.outputs}
            return self.like(self.module.with_main(with_outputs(self._graph, outputs)))
        fresh = {self.values[name]: parameter(self.values[name].type) for name in cut.inputs}
        with building():
            results = substituted([self.values[name] for name in cut.outputs], fresh)
        used = set(in_order(results))
        inputs = {self._names[old]: x for old, x in fresh.items()} | dict(self._graph.inputs)
        graph = Graph(
            {name: x for name, x in inputs.items() if x in used}, dict(zip(cut.outputs, results, strict=True))
        )
        if self.module.is_open:
            try:
                graph = bind_sizes(graph, sizes_in_shapes(inputs, {name: x.shape for name, x in cut.types.items()}))
            except KeyError as unknown:
                raise ConversionError(error(Code.UNBOUND_DIMENSION, f"The part needs the size {unknown}.")) from None
        return self.like(Module.of(graph))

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
        graph = Graph({**self._graph.inputs, **dict(zip(names, fresh.values(), strict=True))}, outputs)
        return self.like(self.module.with_main(with_outputs(graph, own_outputs(graph))))
