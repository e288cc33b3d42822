"""Checks a language model: the source's runtime continues a prompt, and the bundle is taken through the same tokens.

So a near tie, after which the two would write different texts, hides no later fault and raises no alarm.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from converters.diagnostics import Code, error
from converters.engines.bundle import Bundle
from converters.engines.isolation import EngineError, EngineUnavailable, aside
from converters.engines.language import calls_for
from converters.engines.reference import Arrays, Reference
from converters.formats.tokenizer import Tokenizer
from converters.importers.decoder import Decoder
from converters.importers.source import Source
from converters.ir import Array
from converters.ir.types import F16, F32, F64
from converters.report import COUNT, IS_PREFILL, LOGITS, POSITION, LanguageModel, OutputError, Tolerance, Verification
from converters.targets.compiler import Sample
from converters.verify.comparison import allowed_errors, compare
from converters.verify.evidence import why_uninformative
from converters.verify.figures import cosine, differences, snr_db, top1_agreement
from converters.verify.findings import DO_NOT_DEPLOY, not_verified
from converters.verify.judge import badness
from converters.verify.seeded import SEED
from converters.verify.verification import Verdict

DECODED_TOKENS = 32
_BEYOND_A_CHUNK = 5  # So that prefill also runs after a past, and with fewer tokens than it has room for.
_AFTER_A_RESET = 2
_TEXT = (
    "The harbour pilot climbed aboard at dawn, checked the tide table twice, and asked the captain how much water the "
    "ship drew. Ten metres, she said, and 4,200 tonnes of grain. He nodded, and explained that the channel "
)
# As shares of the logits' reach. docs/language-models.md has the errors that were measured.
_IN_FLOAT32, _IN_FLOAT16 = 2e-4, 1e-2


def centered(logits: Array) -> Array:
    """What all of a token's logits have in common changes no probability, and in GPT-2 it is most of their size."""
    wide = logits.astype(F64)
    return np.asarray(wide - _middle(wide))


def _middle(logits: Array) -> Array:
    return np.asarray(np.median(np.nan_to_num(logits), axis=-1, keepdims=True))


def _encoded(folder: Path, text: str) -> list[int]:
    return Tokenizer(folder).encode(text)


def prompts_for(language: LanguageModel, folder: Path, beyond: int = 0) -> list[list[int]]:
    """A sentence if the tokenizer is there, since random tokens leave a model with little to attend to."""
    length = min(language.prefill_chunk + _BEYOND_A_CHUNK, max(language.context_length // 2, 1))
    if beyond:
        length = max(length, min(beyond + _BEYOND_A_CHUNK, language.context_length - 1))
    with suppress(EngineError):
        if (ids := aside(_encoded, folder, _TEXT)) and max(ids) < language.vocabulary:
            return [np.resize(ids, length).tolist()]
    return [np.random.default_rng(SEED).integers(0, language.vocabulary, length).tolist()]


@dataclass
class Transcript:
    """What the source made of one prompt."""

    prompt: Sequence[int]
    decoded: list[int] = field(default_factory=list)
    logits: dict[int, Array] = field(default_factory=dict)  # By the position of the token that they follow.


def transcribe(
    reference: Reference, decoder: Decoder, prompt: Sequence[int], steps: int, forced: Sequence[int] = ()
) -> Transcript:
    """It takes the `forced` tokens, or else the likeliest. The prompt is one call, if the model takes so many."""
    assert reference.session
    transcript, outputs, position = Transcript(prompt), dict[str, Array](), 0
    pieces = [[token] for token in prompt] if decoder.inputs.takes_one_token else [prompt]
    with reference.session() as call:
        while pieces:
            outputs = call(decoder.feeds(piece := pieces.pop(0), position, outputs))
            rows = outputs[decoder.logits].reshape(-1, outputs[decoder.logits].shape[-1])
            position += len(piece)
            transcript.logits |= zip(range(position - len(rows), position), rows.astype(F32), strict=True)
            if not pieces and (done := len(transcript.decoded)) < steps:
                transcript.decoded.append(forced[done] if forced else int(rows[-1].argmax()))
                pieces.append(transcript.decoded[-1:])
    return transcript


def steps_after(prompt: Sequence[int], language: LanguageModel) -> int:
    return min(DECODED_TOKENS, language.context_length - len(prompt))


def _end_of(call: Arrays) -> int:
    return int(call[POSITION] + call[COUNT]) - 1


@dataclass(frozen=True)
class LanguageCheck:
    bundle: Bundle
    source: Source
    decoder: Decoder
    language: LanguageModel
    given_tolerance: float | None

    @property
    def tolerance(self) -> Tolerance:
        has_halves = any(cache.dtype == F16 for cache in self.decoder.inputs.caches.values())
        if self.given_tolerance is not None:
            relative, reason = self.given_tolerance, 'set by the option "tolerance"'
        elif has_halves or self.source.has_bfloat16 or self.bundle.engine.half_precision:
            relative, reason = _IN_FLOAT16, "the default for logits with float16 on either side"
        else:
            relative, reason = _IN_FLOAT32, "the default for logits in float32"
        return Tolerance(relative=relative, near_zero="peak", reason=f"{reason}, which count from their median")

    def _calls(self, transcript: Transcript) -> Iterator[tuple[Arrays, Array | None]]:
        """Each with the logits that it should give. Some sources tell none within a prompt."""
        pieces, position = [transcript.prompt, *([token] for token in transcript.decoded)], 0
        for piece in pieces:
            for call in calls_for(piece, position, self.language):
                yield call, transcript.logits.get(_end_of(call))
            position += len(piece)

    def _transcripts(self, prompts: Sequence[Sequence[int]]) -> list[Transcript]:
        """The last one is short. It shows that nothing is left of the others after a reset."""
        reference, count = self.source.references[0], min(_AFTER_A_RESET, len(prompts[0]))
        again = np.random.default_rng(SEED).integers(0, self.language.vocabulary, count).tolist()  # For sample.bin too.
        try:
            whole = [transcribe(reference, self.decoder, x, steps_after(x, self.language)) for x in prompts]
            return [*whole, transcribe(reference, self.decoder, again, 0)]
        except EngineError as failure:
            reason = f"{reference.name} can't run the source: {failure}"
            raise EngineUnavailable(reason, "Check that the model generates text there.") from None

    def run(self, prompts: Sequence[Sequence[int]], are_given: bool) -> Verdict:
        result = Verification(
            reference=self.source.references[0].name,
            inputs="given" if are_given else "seeded",
            tolerance=self.tolerance,
        )
        verdict, started = Verdict(result, None), time.perf_counter()
        try:
            transcripts = self._transcripts(prompts)
            calls = [pair for transcript in transcripts for pair in self._calls(transcript)]
            result.seconds["reference"] = round(time.perf_counter() - started, 3)
            first_of_last, wanted = next(self._calls(transcripts[-1]))
            if wanted is not None:
                inputs = [first_of_last[info.name] for info in self.bundle.inputs]
                verdict.make_sample = lambda: Sample(
                    inputs, [wanted], [allowed_errors(centered(wanted), self.tolerance)]
                )
            self.bundle.engine.validate()
            outputs, run = self.bundle.run_all([call for call, _ in calls], for_verdict=True)
        except EngineUnavailable as missing:
            verdict.give_up(missing)
        except EngineError as failure:
            result.status, result.reason = "failed", f"The target's own tools reject the artifact: {failure}"
            verdict.diagnostics.append(error(Code.ARTIFACT_REJECTED, result.reason, "Please report this."))
        else:
            result.engine, result.device, verdict.packets = run.engine, run.device, run.packets
            result.seconds["run"] = round(time.perf_counter() - started - result.seconds["reference"], 3)
            result.prompt_tokens = sum(len(x.prompt) for x in transcripts[:-1])
            result.decoded_tokens = sum(len(x.decoded) for x in transcripts)
            pairs = zip(calls, outputs, strict=True)
            self._judge(verdict, [(call, got[LOGITS], want) for (call, want), got in pairs if want is not None])
        return verdict

    def _judge(self, verdict: Verdict, trials: Sequence[tuple[Arrays, Array, Array]]) -> None:
        result, name = verdict.verification, self.decoder.logits
        actual, expected = np.stack([got for _, got, _ in trials]), np.stack([want for *_, want in trials])
        actual, expected = actual - _middle(expected.astype(F64)), centered(expected)
        each = [
            compare(name, got, want, self.tolerance).model_copy(update={"sample": number})
            for number, (got, want) in enumerate(zip(actual, expected, strict=True))
        ]
        wrong = next((one for one in each if not one.passed), None)
        worst = wrong or max(each, key=badness)
        worst.snr_db, worst.cosine = snr_db(expected, differences(actual, expected)), cosine(actual, expected)
        worst.top1_agreement = round(top1_agreement(actual, expected, 1), 6)
        result.samples, result.outputs, result.status = len(trials), [worst], "failed" if wrong else "passed"
        if wrong:
            result.reason = _mismatch(wrong, trials[wrong.sample][0])
            hint = f'{DO_NOT_DEPLOY} To find the node, convert the model without "llm", with its dimensions bound.'
            verdict.diagnostics.append(error(Code.VERIFICATION_MISMATCH, result.reason, hint))
        elif kind := why_uninformative([expected]):
            reason = f'output "{name}" is {kind} on both sides, so comparing it showed nothing'
            verdict.doubt([not_verified(reason, "Check the model's export.")])


def _mismatch(output: OutputError, call: Arrays) -> str:
    size = "NaN or infinite" if output.max_abs_error is None else f"{output.max_abs_error:.3g}"
    return (
        f'Output "{output.name}" first differs from the source at position {_end_of(call)}, in '
        f"{'prefill' if call[IS_PREFILL] else 'decode'}: {output.mismatched:,} of {output.elements:,} logits are off, "
        f"and the largest error is {size}."
    )
