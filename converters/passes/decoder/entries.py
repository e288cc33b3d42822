"""Builds a decoder's prefill and decode entry points. Both return only the logits of their last token."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from converters.diagnostics import Code, ConversionError, error
from converters.ir import Graph, Module, TensorType, Value, constant, ops, parameter
from converters.ir.builder import building
from converters.ir.rewrite import rewrite_graph
from converters.ir.symbols import Size, product_of
from converters.ir.types import F16, F32, I32, compact, is_float
from converters.manifest.language import COUNT, DECODE, LOGITS, POSITION, PREFILL, TOKEN_IDS
from converters.passes import PassContext
from converters.passes.blocks import pack_blocks, tie_embeddings
from converters.passes.decoder.attention import WITHOUT_LLM, with_caches_as_state
from converters.passes.decoder.lengths import (
    PAST,
    TOKENS,
    Lengths,
    affected_by_inputs,
    critical_lengths,
    trim_position_tables,
)
from converters.passes.interface import describe_tensor
from converters.passes.padding.padder import Padder


def _is_dense_layer(op: Value) -> bool:
    if op.prim is not ops.matmul or not is_float(op.dtype) or not (weights := op.operands[1]).is_constant:
        return False
    is_whole = weights.rank == 2 and compact(weights.array).shape == weights.shape
    return is_whole and weights.static_shape[0] % ops.BLOCK_MULTIPLE == 0


def project_used_rows(graph: Graph, lengths: Lengths) -> Graph:
    """Makes every dense layer a projection, and tells it how many tokens a call has."""

    def rewrite(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if _is_dense_layer(op):
            layer = ops.projection(new[op.operands[0]], [op.operands[1].transpose((1, 0))], None)
        elif op.prim is ops.project:
            layer = op.with_operands(*(new[x] for x in op.operands))
        else:
            return None
        if layer.prim is not ops.project or product_of(layer.shape[:-1]) != lengths.tokens:
            return layer
        return layer.with_operands(layer.operands[0], constant(lengths.tokens, I32), *layer.operands[2:])

    return rewrite_graph(graph, rewrite)


def in_float32(graph: Graph) -> Graph:
    """Widens float16 activations to float32, since a residual stream can overflow. Weights keep their type."""

    def widen(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim is ops.project:
            x, used, gain, *matrix = (new[operand] for operand in op.operands)
            return op.with_operands(x.astype(F32), used, gain.astype(F32), *matrix)
        if op.prim is ops.block_rows:
            return op.with_operands(*(new[x] for x in op.operands), dtype=F32)
        if op.prim is ops.gather and op.operands[0].is_constant and op.dtype == F16:
            return op.with_operands(*(new[x] for x in op.operands)).astype(F32)
        if op.is_constant or F16 not in (op.dtype, *(x.dtype for x in op.operands)):
            return None
        operands = (new[x].astype(F32) if x.dtype == F16 else new[x] for x in op.operands)
        return op.with_operands(*operands, **({"dtype": F32} if op.attrs.get("dtype") == F16 else {}))

    return rewrite_graph(graph, widen) if any(op.dtype == F16 for op in graph.ops) else graph


def _last_mixed(logits: Value, lengths: Lengths) -> Value:
    """Returns the last hidden state: the earliest per-token value from which alone the logits follow."""
    affected, found, x = affected_by_inputs([logits]), logits, logits
    while len(varying := {operand for operand in x.operands if operand in affected}) == 1 and not x.regions:
        x = varying.pop()
        found = x if lengths.tokens in x.shape and is_float(x.dtype) else found
    return found


def _entry(graph: Graph, state: Sequence[str], lengths: Lengths, rows: int, has_count: bool) -> Graph:
    (ids,) = (x for name, x in graph.inputs.items() if name not in state)
    (_, logits), *watched = (pair for pair in graph.outputs.items() if pair[0] not in state)
    inputs = {TOKEN_IDS: parameter(TensorType(I32, (rows,))), POSITION: parameter(TensorType(I32, ()))}
    if has_count:
        inputs[COUNT] = parameter(TensorType(I32, ()))

    def padder(position: Value, count: Value, most: int) -> Padder:
        made = Padder({PAST: (0, lengths.context - 1), TOKENS: (1, most)}, {PAST: position, TOKENS: count})
        made.padded |= {x: x for x in (position, count, *(graph.inputs[name] for name in state))}
        return made

    with building():
        one = constant(1, I32)
        pad = padder(inputs[POSITION], inputs.get(COUNT, one), rows)
        pad.padded[ids] = inputs[TOKEN_IDS].reshape((1, rows)).astype(ids.dtype)
        hidden, last = _last_mixed(logits, lengths), pad.extent(lengths.tokens - 1)
        head = padder(pad.extent(lengths.past) + last, one, 1)
        head.padded[hidden] = ops.gather(pad(hidden), last.reshape((1,)), axis=hidden.shape.index(lengths.tokens))
        outputs = {LOGITS: head(logits).reshape((-1,)).astype(F32)}
        for name, x in watched:
            by_token = ops.move_axis(pad.zeroed(x), x.shape.index(lengths.tokens), 0).reshape((rows, -1))
            outputs[name] = ops.pad_axis(by_token.astype(F32), 0, 0, lengths.chunk - rows, 0)
        outputs |= {name: pad(graph.outputs[name]) for name in state}
    return Graph(inputs | {name: graph.inputs[name] for name in state}, outputs)


def has_row_for_each_token(x: Value, lengths: Lengths) -> bool:
    """True if an entry point can return this inner tensor, for the error by layer and for a diagnosis."""
    open_sizes = [size for size in x.shape if isinstance(size, Size)]
    return is_float(x.dtype) and open_sizes == [lengths.tokens] and x.shape[-1] not in (1, lengths.tokens)


def caches_to_state(
    module: Module, context: PassContext, outputs: Sequence[str], caches: Collection[str], lengths: Lengths
) -> Module:
    """Replaces the past keys and values among the inputs with state. `outputs` are kept, and start with the logits."""
    past = {module.main.inputs[name] for name in caches}
    graph, state = with_caches_as_state(module.main, outputs, past, lengths)
    if not state:
        message = "The model is not a decoder with a KV cache: its logits do not depend on its cache."
        raise ConversionError(error(Code.NOT_A_DECODER, message, WITHOUT_LLM))
    lengths.critical.update(critical_lengths(graph, lengths))
    return replace(module.with_main(graph), state=state)


def build_entry_points(module: Module, context: PassContext, lengths: Lengths) -> Module:
    """Pads the decoder twice: to a chunk of tokens for prefill, and to one for decode. Raises NeedsStaticShape."""
    graph = project_used_rows(pack_blocks(trim_position_tables(module.main, lengths), by_channel=True), lengths)
    graph, state = tie_embeddings(in_float32(graph)), module.state
    prefill = _entry(graph, state, lengths, lengths.chunk, has_count=True)
    module = Module({PREFILL: prefill, DECODE: _entry(graph, state, lengths, 1, has_count=False)}, state)
    context.manifest.inputs = [describe_tensor(*pair) for pair in module.input_types.items()]
    context.manifest.outputs = [describe_tensor(*pair) for pair in module.output_types.items()]
    return module
