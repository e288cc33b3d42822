"""The conversion of a decoder with `llm`: into a module that keeps its cache, and a bundle that generates text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from converters.diagnostics import Code, ConversionError, Diagnostic, NodeError, error, warning
from converters.engines.bundle import Bundle
from converters.engines.reference import Arrays
from converters.formats.tokenizer import TOKENIZER, stop_tokens, tokenizer_files
from converters.importers.decoder import Decoder, import_decoder, not_a_decoder
from converters.importers.source import Source
from converters.ir import Graph, Module, ops
from converters.ir.rewrite import in_every_region
from converters.ir.symbols import static
from converters.options import DEFAULT_CONTEXT, DEFAULT_PREFILL_CHUNK, Options
from converters.passes.blocks import pack_blocks, tie_embeddings
from converters.passes.decoder.attention import WITHOUT_LLM, with_caches_as_state
from converters.passes.decoder.entries import in_float32, module_of, project_used_rows
from converters.passes.decoder.lengths import Lengths, critical_lengths, longest_context, trim_position_tables
from converters.passes.fuse_normalizations import fuse_normalizations
from converters.passes.legalize import blame
from converters.pipeline.steps import Conversion
from converters.report import (
    COUNT,
    DECODE,
    IS_PREFILL,
    LOGITS,
    POSITION,
    TOKEN_IDS,
    LanguageModel,
    TensorInfo,
)

if TYPE_CHECKING:
    from converters.verify.verification import Verdict


@dataclass
class LanguageConversion(Conversion):
    """Its `samples` are the user's arrays as they came, of which only the token ids count."""

    folder: Path = field(kw_only=True)  # The model's, where its tokenizer lies.
    decoder: Decoder | None = None
    module: Module | None = None
    critical_lengths: Sequence[int] = ()

    def read(self) -> None:
        report = self.recorder.report
        self.decoder, graph, lengths, language = read_decoder(
            self.source, self.compiler.options, self.folder, report.diagnostics
        )
        past = {graph.inputs[name] for name in self.decoder.inputs.caches}
        graph = in_every_region(fuse_normalizations, graph)
        graph, state = with_caches_as_state(graph, self.decoder.logits, past, lengths)
        if not state:
            raise not_a_decoder("its logits do not depend on its cache")
        self.critical_lengths = critical_lengths(graph, lengths)
        graph = project_used_rows(pack_blocks(trim_position_tables(graph, lengths), by_channel=True), lengths)
        self.module = module_of(tie_embeddings(in_float32(graph)), state, lengths)
        self.imported = self.module.entries[DECODE]
        self.recorder.keep_entries(self.module)

        report.language = language
        report.inputs, report.outputs = _interface(language)

    def compile(self) -> None:
        assert self.module
        self.compiler.emit(self.legalized(self.module), self.recorder)
        files = tokenizer_files(self.folder)
        self.recorder.copy_files(files)
        if TOKENIZER not in (path.name for path in files):
            message = f"There is no {TOKENIZER} beside the model, so the bundle takes token ids and no text."
            hint = "Put it there, with tokenizer_config.json. For an upload, send the whole folder as a zip or a tar."
            self.recorder.report.diagnostics.append(warning(Code.NO_TOKENIZER, message, hint))

    def check(self, bundle: Bundle, by_layers: bool = True, made_by: str | None = None) -> "Verdict":
        from converters.verify.language import LanguageCheck, prompts_for

        report = self.recorder.report
        assert self.decoder and report.language
        given = given_prompts(self.samples, report.language)
        prompts = given or prompts_for(report.language, self.folder)
        if (longest := max(self.critical_lengths, default=0)) >= max(map(len, prompts)):
            prompts = [*given, *prompts_for(report.language, self.folder, beyond=longest)]
        check = LanguageCheck(bundle, self.source, self.decoder, report.language, self.compiler.options.tolerance)
        verdict = check.run(prompts, are_given=bool(given))
        report.verification = verdict.verification
        report.diagnostics += verdict.diagnostics
        return verdict


def read_decoder(
    source: Source, options: Options, folder: Path, found: list[Diagnostic]
) -> tuple[Decoder, Graph, Lengths, LanguageModel]:
    """Adds the import's warnings to `found`. Raises ConversionError."""
    context, chunk = options.context_length or DEFAULT_CONTEXT, options.prefill_chunk or DEFAULT_PREFILL_CHUNK
    decoder, graph, lengths, notes = import_decoder(source, options.dims, context, chunk)
    found += notes
    _refuse_rounded_activations(graph)
    _settle_context(graph, lengths, options, takes_prompts=not decoder.inputs.takes_one_token)
    language = LanguageModel(
        context_length=lengths.context,
        prefill_chunk=lengths.chunk,
        vocabulary=static(graph.outputs[decoder.logits].shape[-1]),
        cache_elements_per_token=sum(cache.heads * cache.width for cache in decoder.inputs.caches.values()),
        token_input=decoder.inputs.ids.name,
        logits_output=decoder.logits,
        stop_tokens=stop_tokens(folder),
    )
    return decoder, graph, lengths, language


def given_prompts(samples: Sequence[Arrays] | None, language: LanguageModel) -> list[list[int]]:
    """One for each row of the token ids. Raises ConversionError."""
    if not samples:
        return []
    name, most = language.token_input, language.context_length
    ids = np.asarray(samples[0].get(name, ()))
    if ids.dtype.kind not in "iu" or not ids.size or not ids.ndim or ids.shape[-1] > most:
        message = f'With "llm", the samples must have "{name}": prompts of 1 to {most:,} integers, one in each row.'
        raise ConversionError(error(Code.INVALID_INPUTS, message, "The other inputs are not needed."))
    if ids.min() < 0 or ids.max() >= language.vocabulary:
        message = f'"{name}" has ids outside the vocabulary of {language.vocabulary:,}.'
        raise ConversionError(error(Code.INVALID_INPUTS, message, "Use the model's own tokenizer."))
    prompts: list[list[int]] = ids.reshape(-1, ids.shape[-1]).tolist()
    return prompts


def _refuse_rounded_activations(graph: Graph) -> None:
    """Their grids, or their rounding errors, would depend on how a prompt is cut into chunks."""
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


def _interface(language: LanguageModel) -> tuple[list[TensorInfo], list[TensorInfo]]:
    """Of one call, whichever entry point it is for."""

    def info(name: str, dtype: str, *shape: int) -> TensorInfo:
        return TensorInfo(name=name, shape=list(shape), dtype=dtype, artifact_dtype=dtype)

    tokens, logits = info(TOKEN_IDS, "int32", language.prefill_chunk), info(LOGITS, "float32", language.vocabulary)
    return [tokens, info(POSITION, "int32"), info(COUNT, "int32"), info(IS_PREFILL, "bool")], [logits]
