"""Writes a legal graph as an ONNX model. Its nodes keep the names that they had in the source."""

from collections.abc import Mapping, Sequence
from functools import partial, reduce

from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from converters.ir import Graph, TensorType, Trait, Value, ops
from converters.ir.module import counts_of, own_outputs
from converters.ir.symbols import LARGEST, Size, Symbols
from converters.ir.types import BOOL, I64, compact
from converters.targets.onnx.native import in_native_form
from converters.targets.onnx.native_node import onnx_node
from converters.targets.onnx.nodes import Names, Nodes
from converters.targets.onnx.operators import EMITTERS
from converters.targets.onnx.weights import WeightFile
from converters.version import __version__

OPSET = 21  # The first with 16-bit quantization.
_IR_VERSION = 10

_Tensors = dict[Value, list[str]]  # A loop or a conditional has several.


def _info(name: str, type: TensorType) -> ValueInfoProto:
    shape = [_name_of(size) if isinstance(size, Size) else size for size in type.shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(type.dtype), shape)


def _is_name(size: Size) -> bool:
    return size.terms == {(size.names[0],): 1}


def _name_of(size: Size) -> str:
    return size.names[0] if _is_name(size) else str(size)


def measuring_node(symbol: str) -> str:
    """Names the node that gives a data-dependent size in a written model. `max_dims` bounds it by that name."""
    return f"{symbol}/size"


def _importance(op: Value) -> int:
    """Ranks the ops that came from one source node. The highest keeps that node's name."""
    if op.prim in (ops.quantize, ops.dequantize) or not op.operands:
        return 0
    if op.prim in (onnx_node, ops.matmul, ops.softmax):
        return 3
    return 1 if Trait.MOVEMENT in op.prim.traits else 2


class _Writer:
    def __init__(self, graph: Graph, weights: WeightFile | None) -> None:
        self._graph = graph
        sizes = (size for x in (*graph.inputs.values(), *graph.ops) for size in x.shape if isinstance(size, Size))
        self._symbols = next((size.symbols for size in sizes), Symbols())
        named = sorted((op for op in graph.all_ops if op.origins and _importance(op)), key=_importance)
        self._namesakes = {op.origins[0].node: op for op in named}
        store = weights.tensor if weights else numpy_helper.from_array
        self._out = Nodes(Names([*graph.inputs, *graph.outputs]), Names(self._namesakes), store)

    def main_graph(self) -> GraphProto:
        graph, out = self._graph, self._out
        results = self._inline(graph, self._checked_inputs())
        renamed: dict[str, str] = {}
        computed = {name for node in out.nodes for name in node.output}
        own = own_outputs(graph)
        for name, result in zip(graph.outputs, results, strict=True):
            if name in graph.inputs or name not in own:
                continue
            if result in renamed or result not in computed or graph.has_regions:
                out.owner, result = name, out.add("Identity", result)
            renamed[result] = name
        for node in out.nodes:
            for side in (node.input, node.output):
                side[:] = [renamed.get(name, name) for name in side]
        inputs, outputs = ([_info(name, x.type) for name, x in side.items()] for side in (graph.inputs, own))
        return helper.make_graph(out.nodes, "model", inputs, outputs, out.initializers)

    def _checked_inputs(self) -> list[str]:
        """Returns the inputs, one behind a Reshape that fails if their sizes break a bound or a constraint."""
        out, inputs, checked = self._out, self._graph.inputs, None
        for name, x in inputs.items():
            for axis, size in enumerate(x.shape):
                if isinstance(size, Size) and _is_name(size) and size.names[0] not in out.sizes:
                    out.sizes[size.names[0]] = out.add("Shape", name, start=axis, end=axis + 1)
                    checked = name
        known, symbols = list(out.sizes), self._symbols
        slacks = [most - symbols.size(x, 0) for x in known if (most := symbols.declared[x][1]) < LARGEST]
        for one in (one for one in symbols.constraints if set(one.slack.names) <= set(known)):
            slacks += [one.slack, -one.slack] if one.is_equality else [one.slack]
        if checked is None or not slacks:
            return list(inputs)
        shape = reduce(
            partial(out.add, "Add"), (self._zero_if_valid(out.size(x)) for x in slacks), out.add("Shape", checked)
        )
        return [out.add("Reshape", name, shape, allowzero=1) if name == checked else name for name in inputs]

    def _zero_if_valid(self, slack: str) -> str:
        """Returns a vector of one zero. Computing it fails if `slack` is negative."""
        out = self._out
        length = out.add("Sub", out.size(1), out.add("Min", slack, out.size(0)))
        return out.add("Reshape", out.add("Reshape", out.size(0), length), out.size(1))

    def _define_size(self, symbol: str, count: str) -> None:
        """Writes a data-dependent size as a Range's length, which an import can bound. Over it, a Gather fails."""
        out = self._out
        length, zero = out.cast(count, I64), out.constant(0, I64)
        excess = out.add("Max", out.add("Sub", length, out.constant(self._symbols.declared[symbol][1], I64)), zero)
        length = out.add("Add", length, out.add("Gather", out.size(0), excess))
        places = out.add("Range", zero, length, out.constant(1, I64))
        out.nodes[-1].name = measuring_node(symbol)
        out.sizes[symbol] = out.add("Shape", places)

    def _inline(self, graph: Graph, arguments: Sequence[str]) -> list[str]:
        tensors: _Tensors = {x: [name] for x, name in zip(graph.inputs.values(), arguments, strict=True)}
        counts = counts_of(graph)
        for op in (*graph.inputs.values(), *graph.ops):
            if op not in tensors and not op.is_constant:
                tensors[op] = self._emit(op, tensors)
            for symbol in (x for x, count in counts.items() if count is op and x in self._symbols.declared):
                self._define_size(symbol, self._tensor(op, tensors))
        return [self._tensor(x, tensors) for x in graph.outputs.values()]

    def _tensor(self, x: Value, tensors: _Tensors) -> str:
        out = self._out
        if x not in tensors:
            distinct = compact(x.array)
            is_worth_expanding = distinct.size < x.array.size > 4096
            tensors[x] = [out.constant(distinct if is_worth_expanding else x.array)]
            if is_worth_expanding:
                tensors[x] = [out.add("Expand", tensors[x][0], out.vector(x.shape))]
        return tensors[x][0]

    def _emit(self, op: Value, tensors: _Tensors) -> list[str]:
        out = self._out
        if op.prim is ops.get_result:
            return [tensors[op.operands[0]][op.attrs["number"]]]
        out.owner = owner = op.origins[0].node if op.origins else "model"
        read = op.operands[:1] if op.prim in (ops.quantize, ops.dequantize) else op.operands
        inputs = [self._tensor(x, tensors) if x.size != 0 or op.prim is not onnx_node else "" for x in read]
        if op.prim is ops.while_:
            results = self._loop(op, inputs)
        elif op.prim is ops.if_:
            results = self._conditional(op, inputs)
        else:
            results = [EMITTERS[op.prim](out, op, *inputs)]
        if self._namesakes.get(owner) is op:
            out.nodes[-1].name = owner
            del self._namesakes[owner]
        return results

    def _subgraph(
        self, nodes: list[NodeProto], inputs: Mapping[str, TensorType], results: Sequence[tuple[str, Value]]
    ) -> GraphProto:
        """Finishes a body inside `Nodes.subgraph`. Each output gets an Identity, since it must be the body's own."""
        outputs = [_info(self._out.add("Identity", name), x.type) for name, x in results]
        return helper.make_graph(nodes, "body", [_info(*one) for one in inputs.items()], outputs)

    def _conditional(self, op: Value, inputs: Sequence[str]) -> list[str]:
        branches = {}
        for name, region in zip(("then_branch", "else_branch"), op.regions, strict=True):
            with self._out.subgraph() as nodes:
                results = zip(self._inline(region, inputs[1:]), region.outputs.values(), strict=True)
                branches[name] = self._subgraph(nodes, {}, list(results))
        return self._out.several("If", inputs[:1], len(op.regions[0].outputs), **branches)

    def _loop(self, op: Value, inputs: Sequence[str]) -> list[str]:
        out, (condition, body) = self._out, op.regions
        count = len(body.outputs)
        (starts,) = self._inline(condition, inputs)
        types = [TensorType(I64, ()), TensorType(BOOL, ()), *(x.type for x in op.operands[:count])]
        arguments = {out.tensors.fresh(f"{out.owner}/state"): type for type in types}
        with out.subgraph() as nodes:
            following = self._inline(body, [*list(arguments)[2:], *inputs[count:]])
            goes_on = self._inline(condition, [*following, *inputs[count:]])
            results = zip([*goes_on, *following], [*condition.outputs.values(), *body.outputs.values()], strict=True)
            graph = self._subgraph(nodes, arguments, list(results))
        return out.several("Loop", ["", starts, *inputs[:count]], count, body=graph)


def write_native(graph: Graph, weights: WeightFile | None = None) -> ModelProto:
    """Writes a graph that is in native form. Without `weights`, the constants are stored in the model itself."""
    domains = {dict(op.attrs["attributes"]).get("domain") for op in graph.all_ops if op.prim is onnx_node}
    return helper.make_model(
        _Writer(graph, weights).main_graph(),
        opset_imports=[helper.make_opsetid("", OPSET), *(helper.make_opsetid(x, 1) for x in domains if x)],
        ir_version=_IR_VERSION,
        producer_name="Lowerdeck",
        producer_version=__version__,
    )


def write_model(graph: Graph, weights: WeightFile | None = None) -> ModelProto:
    return write_native(in_native_form(graph), weights)
