"""Packs a language model's weights: in 4 bits, or with quantize=auto, some of them in 8."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from converters.engines.onnx.runtimes import reference_for_export
from converters.engines.reference import Reference
from converters.formats.artifacts import QUANTIZED_MODEL
from converters.importers.decoder import Decoder, Prompt
from converters.ir import Array
from converters.options import DEFAULT_KL_FOR_AUTO
from converters.quantizer import findings
from converters.quantizer.export import QuantizerJob, QuantizerResult, write_export
from converters.quantizer.float_model import require_passed
from converters.quantizer.four_bits import packed_source, packer_for, summary_of
from converters.quantizer.loss import decibels
from converters.quantizer.packing import Inputs, Matrix
from converters.quantizer.texts import Texts
from converters.report import QuantizationLoss, TextLoss
from converters.verify.divergence import kl_divergence, log_softmax
from converters.verify.figures import largest
from converters.verify.judge import Trial
from converters.verify.prompt_scenario import logit_judge
from converters.verify.prompts import completed_prompts, given_prompts, steps_after, transcriber

_MOST_STEPPED = 128  # The tokens of a text that are scored one call at a time, if a call gives only its last logits.
_BANDS = 8  # Runs of layers whose sensitivity is measured together.
_TEXTS_FOR_RANKING = 2

Bits = Mapping[Matrix, int | None]


def _predictions(reference: Reference, decoder: Decoder, texts: Sequence[Prompt]) -> Iterator[Array]:
    """Yields, for each text, the log-probabilities that follow each of its tokens but the last."""
    with transcriber(reference, decoder) as transcribe:
        for text in texts:
            if len(logits := transcribe(text[:-1]).logits) < len(text) - 1:
                logits = transcribe(text[:1], len(rest := text.tokens[1:-1][:_MOST_STEPPED]), rest).logits
            yield log_softmax(np.stack(list(logits.values())))


@dataclass
class _Scorer:
    """Compares a quantized model's predictions with the float model's."""

    texts: Sequence[Prompt]
    expected: Sequence[Array]

    @classmethod
    def of(cls, reference: Reference, decoder: Decoder, texts: Sequence[Prompt]) -> "_Scorer":
        texts = [text for text in texts if len(text) > 1]
        return cls(texts, list(_predictions(reference, decoder, texts)))

    def loss(self, reference: Reference, decoder: Decoder, description: str = "") -> tuple[QuantizationLoss, float]:
        """Returns the figures, and the power of the logits' errors over that of the logits."""
        sums, peak = np.zeros(8), 0.0
        predictions = _predictions(reference, decoder, self.texts)
        for text, expected, actual in zip(self.texts, self.expected, predictions, strict=True):
            for got, want, token in zip(actual, expected, text.tokens[1:], strict=False):
                with np.errstate(all="ignore"):
                    divergence = kl_divergence(want, got)
                    # What all of a token's logits have in common changes no probability.
                    a, b = got - got.mean(), want - want.mean()
                sums += [1, divergence, got[token], want[token], got.argmax() == want.argmax(), a @ a, a @ b, b @ b]
                peak = np.maximum(peak, np.abs(a - b).max())
        (count, *_), (_, divergence, own, theirs, agreement, aa, ab, bb) = sums, sums / max(sums[0], 1)
        with np.errstate(all="ignore"):
            noise, similarity = max(aa - 2 * ab + bb, 0) / bb if aa != ab else 0, ab / np.sqrt(aa * bb)
            figures = max(divergence, 0), np.exp(-own), np.exp(-theirs), similarity
        kl, perplexity, in_float, cosine = (round(float(x), 6) if np.isfinite(x) else None for x in figures)
        measured = TextLoss(kl=kl, perplexity=perplexity, float_perplexity=in_float, tokens=count, text=description)
        loss = QuantizationLoss(name=decoder.logits, snr_db=decibels(noise), max_abs_error=largest(np.asarray(peak)))
        loss.cosine, loss.top1_agreement, loss.text = cosine, round(float(agreement), 6), measured
        return loss, noise if np.isfinite(noise) else math.inf

    def divergence(self, reference: Reference, decoder: Decoder) -> float:
        measured = self.loss(reference, decoder)[0].text
        return math.inf if measured is None or measured.kl is None else measured.kl


def _best_buys(matrices: Sequence[Matrix], divergence: Callable[[Bits], float]) -> list[Matrix]:
    """Sorts the matrices by the loss that 8 bits remove for each byte.

    Trying each alone would take too long. Its loss is taken as that of its shape's, times that of its neighbours'.
    """
    shapes = [[x for x in matrices if x.weights.shape == shape] for shape in {x.weights.shape for x in matrices}]
    length = -(-len(matrices) // _BANDS)
    estimates = dict.fromkeys(matrices, 1.0)
    for group in (*shapes, *(matrices[at : at + length] for at in range(0, len(matrices), length))):
        for_a_weight = min(divergence({x: None for x in matrices if x not in group}), 100) / sum(
            x.weights.size for x in group
        )
        estimates |= {x: estimates[x] * for_a_weight for x in group}
    return sorted(matrices, key=lambda x: -estimates[x])


def _require_same_logits(job: QuantizerJob, decoder: Decoder, in_float: Reference, folder: Path) -> None:
    """Checks the float graph against the source, since the artifact is verified only against the quantized model."""
    language, reference, name = job.recorder.manifest.language, job.source.references[0], decoder.logits
    assert language
    judge = logit_judge(decoder, job.source.has_bfloat16)
    prompts = completed_prompts(given_prompts(job.samples, language)[:_TEXTS_FOR_RANKING], decoder, language, folder)
    with transcriber(reference, decoder) as transcribe:
        transcripts = [transcribe(prompt, steps_after(prompt, language)) for prompt in prompts]
    with transcriber(in_float, decoder) as transcribe:
        for wanted in transcripts:
            unrounded = transcribe(wanted.prompt, len(wanted.decoded), wanted.decoded).logits
            for position, logits in wanted.logits.items():
                require_passed(judge.by_tolerance(Trial({}, {name: logits}, {name: unrounded[position]})), reference)


def pack_decoder_weights(job: QuantizerJob, decoder: Decoder, folder: Path) -> QuantizerResult:
    """Quantizes a decoder's weights, and measures the loss on text that it was not calibrated on."""
    language, options, source = job.recorder.manifest.language, job.compiler.options, job.source.references[0]
    assert language
    packer, imported, timed = packer_for(job), decoder.without_computed_inputs(), job.recorder.timed_pass
    unpacked = packed_source(job, packer, dict.fromkeys(packer.matrices))
    _require_same_logits(
        job, decoder, unpacked.like(job.module.map(decoder.with_computed_inputs)).references[0], folder
    )
    with timed("write_texts"):
        texts = Texts.of(job.samples, source, decoder, language, folder, sum(x.weights.size for x in packer.matrices))
    if texts.calibration:
        with timed("round_weights"):
            packer.round_with_feedback(
                Inputs(job.simulator, [imported.feeds(x, 0, {}) for x in texts.calibration], True)
            )
    judging, goal = _Scorer.of(source, decoder, texts.measured), options.max_kl

    if options.quantize == "auto":
        goal, narrow = DEFAULT_KL_FOR_AUTO if goal is None else goal, [x for x in packer.matrices if x.bits == 4]

        def with_bits(bits: Bits) -> Reference:
            return packed_source(job, packer, bits).references[0]

        with timed("meeting_goal"):
            if narrow and judging.divergence(with_bits({}), imported) > goal:
                ranking = _Scorer.of(source, decoder, (texts.calibration or texts.measured)[-_TEXTS_FOR_RANKING:])
                ranked = _best_buys(narrow, lambda bits: ranking.divergence(with_bits(bits), imported))
                suffices = cache(
                    lambda n: judging.divergence(with_bits(dict.fromkeys(ranked[:n], 8)), imported) <= goal
                )
                for matrix in ranked[: bisect_left(range(len(ranked)), True, lo=1, key=suffices)]:
                    matrix.bits, matrix.reason = 8, "it was raised to meet max_kl"

    quantized = packed_source(job, packer)
    write_export(quantized.like(quantized.module.map(decoder.with_computed_inputs)), job.recorder)
    loss, noise = judging.loss(
        reference_for_export(lambda: job.recorder.out / QUANTIZED_MODEL), decoder, texts.description
    )
    summary = summary_of(job, packer, noise, len(texts.calibration), len(texts.measured))
    summary.max_kl = goal
    job.recorder.diagnostics += findings.text_diagnostics(loss, noise, summary, options)
    return QuantizerResult(quantized, summary, [loss], job.samples)
