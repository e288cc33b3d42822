"""The scenario for a language model: the source continues a prompt, and the bundle is teacher-forced with its tokens.

So a near tie, after which the two would write different texts, hides no later fault and raises no alarm.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from converters.engines.isolation import EngineError, EngineUnavailable
from converters.engines.language import calls_for, encoding
from converters.engines.reference import Arrays, Reference
from converters.importers.bound_model import BoundModel
from converters.importers.decoder import Decoder, Prompt
from converters.importers.joined_source import JoinedSource
from converters.importers.source import Source
from converters.ir import Array, Graph, Module
from converters.ir.types import F16, F32
from converters.manifest.language import COUNT, LOGITS, POSITION, LanguageModel
from converters.report import OutputError, Tolerance
from converters.verify.comparison import Leeway, allowed_errors, compare
from converters.verify.judge import Judge, Trial
from converters.verify.prompts import (
    DECODED_TOKENS,
    Transcript,
    centered,
    completed_prompts,
    given_prompts,
    sample_of,
    seeded_source,
    seeded_tokens,
    steps_after,
    transcriber,
)
from converters.verify.scenario import Check, CheckedCall, Scenario, Subject
from converters.verify.seeded import SEED

_MOST_TEXTS = 4  # A folder may hold hundreds, for the quantizer. Arrays are one sample, whose prompts all count.
_AFTER_A_RESET = 2
# These are shares of the logits' range. docs/language-models.md has the errors that were measured.
IN_FLOAT32, _IN_FLOAT16 = 2e-4, 1e-2


class _DecoderModel(BoundModel):
    """Stands for a decoder. Its graph is empty, since a call depends on earlier ones and can't be interpreted alone."""

    def __init__(self, source: Source, logits: str) -> None:
        super().__init__(source, Module.of(Graph({}, {})), {})
        self._logits = logits

    def as_in_graph(self, outputs: Arrays) -> dict[str, Array]:
        return {self._logits if name == LOGITS else name: x for name, x in outputs.items()}

    def as_in_bundle(self, outputs: Arrays) -> dict[str, Array]:
        return {LOGITS if name == self._logits else name: x for name, x in outputs.items()}

    def rounded(self, arrays: Arrays) -> dict[str, Array]:
        return dict(arrays)


@dataclass(frozen=True)
class LogitJudge(Judge):
    """Compares logits, centered on their median, by the tolerance alone."""

    logits: str = LOGITS

    @property
    def is_noisy(self) -> bool:
        return False

    def comparable(self, trial: Trial, name: str) -> tuple[Array, Array]:
        actual, expected = super().comparable(trial, name)
        return (centered(actual, like=expected), centered(expected)) if name == self.logits else (actual, expected)

    def class_axis(self, name: str) -> int | None:
        return 0 if name == self.logits else None

    def _compare(self, trial: Trial, name: str, leeway: Leeway | None = None) -> OutputError:
        return compare(name, *self.comparable(trial, name), self.tolerance)

    def with_leeway(self, trial: Trial, plain: Sequence[OutputError] | None = None) -> list[OutputError]:
        return list(plain or self.by_tolerance(trial))

    def allowed(self, inputs: Arrays, expected: Arrays, with_leeway: bool) -> dict[str, Array]:
        trial = Trial(inputs, expected, expected)
        return {name: allowed_errors(self.comparable(trial, name)[1], self.tolerance) for name in expected}


def logit_judge(decoder: Decoder, has_halves: bool, given: Tolerance | None = None) -> LogitJudge:
    """Returns the judge for logits. `has_halves` says that either side uses 16-bit floats outside the KV cache."""
    if given:
        relative, reason = given.relative, given.reason
    elif has_halves or any(cache.dtype == F16 for cache in decoder.inputs.caches.values()):
        relative, reason = _IN_FLOAT16, "the default for logits with float16 on either side"
    else:
        relative, reason = IN_FLOAT32, "the default for logits in float32"
    tolerance = Tolerance(relative=relative, near_zero="peak", reason=f"{reason}, centered on their median")
    return LogitJudge(Graph({}, {}), tolerance, logits=decoder.logits)


def _rows(watched: Mapping[str, Sequence[Array]], start: int, end: int, chunk: int) -> dict[str, Array]:
    """Returns what an entry point gives for the watched tensors: a row for each token of the call, and then zeros."""
    return {
        name: np.pad(np.array(x[start:end], F32), [(0, chunk - end + start), (0, 0)]) for name, x in watched.items()
    }


def _calls(
    transcript: Transcript, subject: Subject, decoder: Decoder, language: LanguageModel, is_encoded: bool = False
) -> Iterator[CheckedCall]:
    """Yields the calls of a transcript. Where the source returned no logits, the call is made but not compared."""
    position, prompt, sample = 0, transcript.prompt, sample_of(transcript.prompt, language)
    if language.encoder and prompt.source is not None and not is_encoded:
        yield CheckedCall(encoding(prompt.source, language.encoder), None, subject, sample)
    for piece in (prompt, *map(prompt.followed_by, transcript.decoded)):
        ids, embeddings = decoder.embedded(piece)
        for call in calls_for(ids, position, language, embeddings):
            start = int(call.inputs[POSITION])
            end, expected = start + int(call.inputs.get(COUNT, 1)), None
            if (logits := transcript.logits.get(end - 1)) is not None:
                rows = _rows(transcript.watched, start, end, language.prefill_chunk)
                expected = {language.logits_output: logits, **rows}
            where = f" at position {end - 1}, in {call.entry}"
            yield CheckedCall(call, expected, subject, sample, in_float=transcript.in_float.get(end - 1), where=where)
        position += len(piece)


def _add_float_logits(transcripts: Sequence[Transcript], unquantized: tuple[Reference, Decoder] | None) -> None:
    with transcriber(*unquantized) if unquantized else nullcontext() as transcribe:
        for one in transcripts:
            one.in_float = transcribe(one.prompt, len(one.decoded), one.decoded).logits if transcribe else one.logits


def prompt_scenario(
    check: Check, decoder: Decoder, folder: Path, unquantized: tuple[Reference, Decoder] | None = None
) -> Scenario:
    """Builds the scenario. `folder` holds the model's tokenizer, if it has one. Raises EngineUnavailable.

    `unquantized` is the upload, if the check's source was quantized from it.
    """
    language, reference = check.bundle.manifest.language, check.source.references[0]
    assert language
    is_text_to_text = decoder.inputs.has_source_tokens
    given = given_prompts(check.samples and check.samples[:_MOST_TEXTS], language)
    prompts = given if given and not check.adds_samples else completed_prompts(given, decoder, language, folder)
    # A last, short prompt shows that nothing is left of the others.
    short = np.random.default_rng(SEED).integers(0, language.vocabulary, min(_AFTER_A_RESET, len(prompts[0]))).tolist()
    last = Prompt(short, seeded_source(language, folder, _AFTER_A_RESET) if is_text_to_text else prompts[-1].source)
    # Only a model's own files keep the encoder's results, so any other form of it is given the tokens at once.
    is_forced = language.encoder and not isinstance(check.source, JoinedSource)
    forced = seeded_tokens(DECODED_TOKENS, language, folder) if is_forced else []
    most = check.bundle.engine.affordable_calls or DECODED_TOKENS
    try:
        with transcriber(reference, decoder) as transcribe:
            transcripts = [transcribe(prompt, min(steps_after(prompt, language), most), forced) for prompt in prompts]
            transcripts.append(transcribe(last))
        if check.bundle.engine.half_precision and check.again and not check.again.is_foreign:
            _add_float_logits(transcripts[:-1], unquantized)
    except EngineError as failure:
        reason = f"{reference.name} can't run the source: {failure}"
        raise EngineUnavailable(reason, "Check that the model generates text there.") from None
    has_halves = check.source.has_bfloat16 or check.bundle.engine.half_precision is not None
    judge = logit_judge(decoder, has_halves, check.given_tolerance)
    subject = Subject(_DecoderModel(check.source, decoder.logits), judge, reference)
    return Scenario(
        [
            call
            for before, one in zip([None, *transcripts], transcripts, strict=False)
            for call in _calls(
                one, subject, decoder, language, bool(before and before.prompt.source is one.prompt.source)
            )
        ],
        are_given=bool(given),
        public_call=lambda: next(_calls(transcripts[-1], subject, decoder, language)),
        prompt_tokens=sum(map(len, prompts)),
        decoded_tokens=sum(len(transcript.decoded) for transcript in transcripts),
    )
