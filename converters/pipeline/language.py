"""Implements the option `llm`: the import of a decoder, its passes, and its tokenizer."""

from pathlib import Path

from converters.diagnostics import Code, ConversionError, Diagnostic, NodeError, error, warning
from converters.formats.tokenizer import TOKENIZER, stop_tokens, tokenizer_files
from converters.importers.decoder import Decoder, import_decoder, not_a_decoder
from converters.importers.source import Source
from converters.ir import Graph, Module, ops
from converters.ir.module import MAIN
from converters.ir.symbols import static
from converters.manifest.language import LanguageModel
from converters.options import DEFAULT_CONTEXT, DEFAULT_PREFILL_CHUNK, Options
from converters.passes import Pass, PassContext, module_pass, rewriting
from converters.passes.decoder.attention import WITHOUT_LLM
from converters.passes.decoder.entries import build_entry_points, caches_to_state
from converters.passes.decoder.lengths import Lengths, critical_lengths, longest_context
from converters.passes.fuse_normalizations import fuse_normalizations
from converters.passes.legalize import blame
from converters.targets.recorder import Recorder


def import_language_model(source: Source, options: Options, context: PassContext) -> tuple[Module, Decoder]:
    """Imports a decoder and settles its context length. Raises ConversionError if the model is not a decoder."""
    most, chunk = options.context_length or DEFAULT_CONTEXT, options.prefill_chunk or DEFAULT_PREFILL_CHUNK
    decoder, graph, notes = import_decoder(source, options.dims, most, chunk, for_export=bool(options.quantize))
    context.diagnostics += notes
    _refuse_rounded_activations(graph)
    _settle_context(graph, decoder.lengths, options, takes_prompts=not decoder.inputs.takes_one_token)
    decoder.lengths.critical.update(critical_lengths(graph, decoder.lengths))
    return Module({MAIN: graph}, symbols=decoder.lengths.symbols), decoder


def describe_language(module: Module, decoder: Decoder, folder: Path) -> LanguageModel:
    return LanguageModel(
        context_length=decoder.lengths.context,
        prefill_chunk=decoder.lengths.chunk,
        vocabulary=static(module.main.outputs[decoder.logits].shape[-1]),
        cache_elements_per_token=sum(cache.heads * cache.width for cache in decoder.inputs.caches.values()),
        token_input=decoder.inputs.ids.name,
        logits_output=decoder.logits,
        stop_tokens=stop_tokens(folder),
    )


def decoder_passes(decoder: Decoder) -> list[Pass]:
    return [
        rewriting(fuse_normalizations),
        module_pass(caches_to_state, [decoder.logits, *decoder.watched], decoder.inputs.caches, decoder.lengths),
        module_pass(build_entry_points, decoder.lengths),
    ]


def copy_tokenizer(folder: Path, recorder: Recorder) -> None:
    recorder.copy_files(files := tokenizer_files(folder))
    if TOKENIZER not in (path.name for path in files):
        message = f"There is no {TOKENIZER} beside the model, so the bundle takes token ids and no text."
        hint = "Put it there, with tokenizer_config.json. For an upload, send the whole folder as a zip or a tar."
        recorder.diagnostics.append(warning(Code.NO_TOKENIZER, message, hint))


def _refuse_rounded_activations(graph: Graph) -> None:
    """Refuses quantized activations, whose scales or rounding errors would depend on how a prompt is chunked."""
    hint = f"Quantize only its weights, or convert the float model with quantize=w4. {WITHOUT_LLM}"
    refusal, found = NodeError("it quantizes activations", hint, Code.NOT_A_DECODER), list[Diagnostic]()
    for op in (op for op in graph.all_ops if op.prim is ops.quantize):
        blame(op, refusal, found)
    if found:
        raise ConversionError(*found)


def _settle_context(graph: Graph, lengths: Lengths, options: Options, takes_prompts: bool) -> None:
    longest = longest_context(graph, lengths, takes_prompts)
    if longest < min(lengths.context, 2):
        broken = lengths.broken_constraint(lengths.context)
        raise not_a_decoder(f"its shapes fit only if {broken}" if broken else "its tables have a single position")
    if options.context_length and longest < options.context_length:
        reason = f"the model has {longest:,} positions"
        if takes_prompts and longest_context(graph, lengths, takes_prompts=False) > longest:
            reason = f"beyond {longest:,} tokens the model's position encoding depends on the prompt's total length"
        message = f'Option "context_length" is {options.context_length:,}, and {reason}.'
        raise ConversionError(error(Code.INVALID_OPTION, message, f"Give {longest} or less, or leave it out."))
    lengths.context, lengths.chunk = longest, min(lengths.chunk, longest)
