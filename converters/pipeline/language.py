"""Implements the option `llm`: the import of a decoder, its passes, and its tokenizer."""

import json
from dataclasses import replace
from pathlib import Path

from converters.diagnostics import Code, ConversionError, Diagnostic, NodeError, error, warning
from converters.formats.artifacts import GENAI_CONFIG
from converters.formats.model_config import start_token
from converters.formats.tokenizer import TOKENIZER, reading, settings_in, stop_tokens, tokenizer_files
from converters.importers.decoder import Decoder, import_decoder
from converters.importers.decoder_inputs import SOURCE_INPUTS, DecoderInputs, decoder_inputs, not_a_decoder
from converters.importers.encoder_decoder import front_end_in
from converters.importers.source import Source
from converters.ir import Graph, Module, ops
from converters.ir.module import MAIN
from converters.ir.symbols import static
from converters.manifest.language import Encoder, LanguageModel
from converters.options import DEFAULT_CONTEXT, DEFAULT_PREFILL_CHUNK, DEFAULT_SOURCE_LENGTH, Options
from converters.passes import Pass, PassContext, module_pass, rewriting
from converters.passes.decoder.attention import WITHOUT_LLM, readers_of_past
from converters.passes.decoder.entries import build_entry_points, caches_to_state
from converters.passes.decoder.lengths import Lengths, critical_lengths, longest_context, longest_source
from converters.passes.decoder.long_rope import with_prompt_end
from converters.passes.fuse_normalizations import fuse_normalizations
from converters.passes.legalize import blame
from converters.targets.recorder import Recorder


def _imported(source: Source, inputs: DecoderInputs, options: Options) -> tuple[Decoder, Graph, list[Diagnostic]]:
    context, chunk = options.context_length or DEFAULT_CONTEXT, options.prefill_chunk or DEFAULT_PREFILL_CHUNK
    most = 1 if inputs.takes_one_token else context
    lengths = Lengths(context, min(chunk, most), most if options.quantize else min(chunk, most), inputs.takes_one_token)
    if inputs.source and inputs.has_source_tokens:
        if isinstance(fixed := (inputs.source.dims or (1, None))[-1], int):
            raise not_a_decoder(f"its encoder takes a fixed number of tokens, {fixed}")
        lengths.longest_source = options.source_length or DEFAULT_SOURCE_LENGTH
    elif options.source_length:
        message = 'Option "source_length" is for an encoder that takes tokens, which this model has not.'
        raise ConversionError(error(Code.INVALID_OPTION, message, "Leave it out."))
    decoder, graph, notes = import_decoder(source, inputs, lengths)
    _refuse_rounded_activations(graph)
    _settle_source_length(graph, lengths, options)
    _settle_context(graph, decoder, options)
    return decoder, graph, notes


def import_language_model(source: Source, options: Options, context: PassContext) -> tuple[Module, Decoder]:
    """Imports a decoder and settles its context length. Raises ConversionError if the model is not a decoder."""
    inputs = decoder_inputs(source, options.dims)
    try:
        decoder, graph, notes = _imported(source, inputs, options)
        if inputs.source:
            readers_of_past(
                fused := fuse_normalizations(graph), {fused.inputs[x] for x in inputs.caches}, decoder.lengths
            )
    except ConversionError:
        if not inputs.source or inputs.takes_one_token:
            raise
        # A decoder that only ever continues a sequence was traced with one token, and may have no causal mask.
        one_token = replace(inputs.ids, dims=(1, 1))
        decoder, graph, notes = _imported(source, replace(inputs, ids=one_token), options)
    context.diagnostics += notes
    decoder.lengths.critical.update(critical_lengths(graph, decoder.lengths))
    return Module({MAIN: graph}, symbols=decoder.lengths.symbols), decoder


def _describe_encoder(decoder: Decoder, folder: Path) -> Encoder | None:
    if (source := decoder.inputs.source) is None:
        return None
    (kind,) = (kind for kind, name in SOURCE_INPUTS.items() if name == source.name)
    if (start := start_token(folder)) is None:
        hint = "Put the model's generation_config.json or config.json beside it."
        raise not_a_decoder("no configuration gives its decoder_start_token_id", hint)
    shape, mel = decoder.inputs.source_shape(decoder.lengths.longest_source)[1:], front_end_in(folder)
    rate = mel.sample_rate if mel and kind == "audio" else None
    return Encoder(kind=kind, input=source.name, shape=shape, sample_rate=rate, start_token=start)


def describe_language(module: Module, decoder: Decoder, folder: Path) -> LanguageModel:
    return LanguageModel(
        context_length=decoder.lengths.context,
        prefill_chunk=decoder.lengths.chunk,
        vocabulary=static(module.main.outputs[decoder.logits].shape[-1]),
        cache_elements_per_token=sum(cache.heads * cache.width for cache in decoder.inputs.caches.values()),
        token_input=decoder.inputs.ids.name,
        logits_output=decoder.logits,
        stop_tokens=stop_tokens(folder),
        encoder=_describe_encoder(decoder, folder),
        embedding_width=decoder.inputs.embedding_width,
        takes_tokens=decoder.takes_tokens,
        is_recurrent=bool(decoder.inputs.recurrent),
        long_rope_after=decoder.lengths.long_rope_after,
    )


def decoder_passes(decoder: Decoder) -> list[Pass]:
    return [
        rewriting(fuse_normalizations),
        module_pass(caches_to_state, decoder.roles, decoder.lengths),
        module_pass(build_entry_points, decoder.roles, decoder.lengths),
    ]


def _add_search_settings(original: Path, recorder: Recorder) -> None:
    """Carries the model's defaults for sampling over into the genai_config.json that a target has written."""
    config, theirs = settings_in(recorder.out / GENAI_CONFIG), settings_in(original)
    with reading(original.name):
        config["search"] = {**theirs.get("search", {}), **config["search"]}
    recorder.write_texts({GENAI_CONFIG: json.dumps(config, indent=1)})
    recorder.write_manifest()


def copy_tokenizer(folder: Path, recorder: Recorder) -> None:
    files = {path.name: path for path in tokenizer_files(folder)}
    if GENAI_CONFIG in files and (recorder.out / GENAI_CONFIG).exists():
        _add_search_settings(files.pop(GENAI_CONFIG), recorder)
    recorder.copy_files(list(files.values()))
    if TOKENIZER not in files:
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


def _settle_source_length(graph: Graph, lengths: Lengths, options: Options) -> None:
    if (longest := longest_source(graph, lengths)) < lengths.longest_source and longest > 1:
        if options.source_length:
            message = f'Option "source_length" is {options.source_length:,}, and the encoder has {longest:,} positions.'
            raise ConversionError(error(Code.INVALID_OPTION, message, f"Give {longest} or less, or leave it out."))
        lengths.longest_source = longest


def _settle_context(imported: Graph, decoder: Decoder, options: Options) -> None:
    lengths, takes_prompts = decoder.lengths, not decoder.inputs.takes_one_token
    graph, switch = with_prompt_end(imported, lengths)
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
    lengths.long_rope_after = switch if switch and switch < longest else None
    lengths.critical.update(filter(None, [lengths.long_rope_after]))
