"""Builds a language model's entry points. Prefill and decode return only the logits of their last token."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from converters.diagnostics import Code, ConversionError, error
from converters.ir import Graph, Module, TensorType, Value, constant, ops, parameter
from converters.ir.builder import building
from converters.ir.rewrite import rewrite_graph
from converters.ir.symbols import Size, is_symbolic, product_of
from converters.ir.types import F16, F32, I32, is_float
from converters.manifest.language import (
    COUNT,
    DECODE,
    EMBEDDINGS,
    ENCODE,
    LOGITS,
    POSITION,
    PREFILL,
    PROMPT_END,
    TOKEN_IDS,
)
from converters.passes import PassContext
from converters.passes.blocks import is_dense_layer, pack_blocks, tie_embeddings
from converters.passes.decoder.attention import WITHOUT_LLM, attend_through_caches, with_caches_as_state
from converters.passes.decoder.encoder import Encoding, decoder_values, encoding_of
from converters.passes.decoder.lengths import (
    PAST,
    TOKENS,
    Lengths,
    affected_by_inputs,
    critical_lengths,
    trim_position_tables,
)
from converters.passes.decoder.long_rope import with_prompt_end
from converters.passes.decoder.roles import Roles
from converters.passes.interface import describe_tensor
from converters.passes.padding.padder import Padder


def project_used_rows(graph: Graph, lengths: Lengths) -> Graph:
    """Makes the dense layers projections, and tells each how many tokens a call has.

    Those with many rows at a fixed length, as in an encoder of speech, stay matmuls, which reuse their weights more.
    """

    open_sizes = [size for size in (lengths.tokens, lengths.source) if isinstance(size, Size)]

    def rewrite(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if is_dense_layer(op) and (is_symbolic(op.shape) or product_of(op.shape[:-1]) <= lengths.chunk):
            layer = ops.projection(new[op.operands[0]], [op.operands[1].transpose((1, 0))], None)
        elif op.prim is ops.project:
            layer = op.with_operands(*(new[x] for x in op.operands))
        else:
            return None
        if layer.prim is not ops.project or (rows := product_of(layer.shape[:-1])) not in open_sizes:
            return layer
        return layer.with_operands(layer.operands[0], constant(rows, I32), *layer.operands[2:])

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


def _entry(
    graph: Graph, roles: Roles, state: Sequence[str], encoding: Encoding, lengths: Lengths, is_prefill: bool
) -> Graph:
    logits, *watched = roles.outputs
    rows, scalar = lengths.chunk if is_prefill else 1, TensorType(I32, ())
    inputs = {TOKEN_IDS: parameter(TensorType(I32, (rows,))), POSITION: parameter(scalar)}
    inputs |= {COUNT: parameter(scalar)} if is_prefill else {}
    inputs |= {PROMPT_END: graph.inputs[PROMPT_END]} if PROMPT_END in graph.inputs else {}

    def padder(position: Value, count: Value, most: int) -> Padder:
        ranges = {PAST: (0, lengths.context - 1), TOKENS: (1, most), **encoding.ranges}
        made = Padder(ranges, {PAST: position, TOKENS: count, **encoding.counts})
        made.padded |= {x: x for x in (position, count, *inputs.values(), *(graph.inputs[name] for name in state))}
        made.padded |= encoding.results
        return made

    with building():
        one = constant(1, I32)
        pad = padder(inputs[POSITION], inputs.get(COUNT, one), rows)
        ids = graph.inputs[roles.ids]
        pad.padded[ids] = inputs[TOKEN_IDS].reshape((1, rows)).astype(ids.dtype)
        if roles.embeddings:
            given = graph.inputs[roles.embeddings]
            inputs[EMBEDDINGS] = parameter(TensorType(F32, (rows, given.shape[-1])))
            pad.padded[given] = inputs[EMBEDDINGS].reshape((1, rows, -1)).astype(given.dtype)
        for name in roles.recurrent:  # So a new sequence needs no reset.
            pad.padded[graph.inputs[name]] = ops.select(inputs[POSITION] > 0, graph.inputs[name], 0)
        hidden, last = _last_mixed(graph.outputs[logits], lengths), pad.extent(lengths.tokens - 1)
        head = padder(pad.extent(lengths.past) + last, one, 1)
        head.padded[hidden] = ops.gather(pad(hidden), last.reshape((1,)), axis=hidden.shape.index(lengths.tokens))
        outputs = {LOGITS: head(graph.outputs[logits]).reshape((-1,)).astype(F32)}
        for name, x in ((name, graph.outputs[name]) for name in watched):
            by_token = ops.move_axis(pad.zeroed(x), x.shape.index(lengths.tokens), 0).reshape((rows, -1))
            outputs[name] = ops.pad_axis(by_token.astype(F32), 0, 0, lengths.chunk - rows, 0)
        outputs |= {name: pad(graph.outputs[name]).astype(graph.inputs[name].dtype) for name in state}
    return Graph(inputs | {name: graph.inputs[name] for name in state} | encoding.state, outputs)


def has_row_for_each_token(x: Value, lengths: Lengths) -> bool:
    """True if an entry point can return this inner tensor, for the error by layer and for a diagnosis."""
    open_sizes = [size for size in x.shape if isinstance(size, Size)]
    return is_float(x.dtype) and open_sizes == [lengths.tokens] and x.shape[-1] not in (1, lengths.tokens)


def caches_to_state(module: Module, context: PassContext, roles: Roles, lengths: Lengths) -> Module:
    """Replaces the past keys and values among the inputs with state, and keeps only the outputs that `roles` names."""
    main, past = module.main, {module.main.inputs[name] for name in roles.caches}
    outputs = {name: main.outputs[name] for name in roles.outputs}
    graph = Graph(main.inputs, outputs | {name: main.outputs[present] for name, present in roles.recurrent.items()})
    lengths.critical.update(critical_lengths(graph, lengths))
    graph, state = with_caches_as_state(with_prompt_end(graph, lengths)[0], past, lengths)
    if roles.source:
        graph = attend_through_caches(graph, lengths, decoder_values(graph, roles.source))
    if not state and not roles.recurrent:
        message = "The model is not a decoder with a KV cache: its logits do not depend on its cache."
        raise ConversionError(error(Code.NOT_A_DECODER, message, WITHOUT_LLM))
    lengths.critical.update(critical_lengths(graph, lengths))
    return replace(module.with_main(graph), state=[*state, *roles.recurrent])


def build_entry_points(module: Module, context: PassContext, roles: Roles, lengths: Lengths) -> Module:
    """Pads the decoder twice: to a chunk of tokens for prefill, and to one for decode. Raises NeedsStaticShape."""
    graph = project_used_rows(pack_blocks(trim_position_tables(module.main, lengths), by_channel=True), lengths)
    graph, state = tie_embeddings(in_float32(graph)), module.state
    encoding = encoding_of(graph, roles.source, lengths) if roles.source else Encoding()
    entries = {name: _entry(graph, roles, state, encoding, lengths, name == PREFILL) for name in (PREFILL, DECODE)}
    module = Module({ENCODE: encoding.entry, **entries} if encoding.entry else entries, [*state, *encoding.state])
    context.manifest.inputs = [describe_tensor(*pair) for pair in module.input_types.items()]
    context.manifest.outputs = [describe_tensor(*pair) for pair in module.output_types.items()]
    return module
