"""Transcribes with Whisper, window by window, as transformers does. c/speech.h does the same in C."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from converters.formats.generation_config import TASKS
from converters.formats.language_codes import language_code
from converters.formats.tokenizer import Tokenizer
from converters.importers.samples.given import UnreadableSample, invalid
from converters.importers.samples.sounds import waveform
from converters.ir import Array
from converters.ir.types import F64
from converters.manifest.language import LanguageModel
from converters.pipeline.generation.tokens import Generator

_TIMESTAMPS_PER_SECOND, _FRAMES_PER_SECOND = 50, 100


class Segment(NamedTuple):
    start: float  # In seconds.
    end: float
    text: str  # It begins with a space, where the language has them.
    language: str


def _sample_rate(language: LanguageModel) -> int:
    if not (language.encoder and language.encoder.kind == "audio" and language.encoder.sample_rate):
        raise invalid("The model takes no audio.", "Convert a speech model, such as Whisper, with llm=true.")
    return language.encoder.sample_rate


def samples_of(audio: Path | Array, language: LanguageModel) -> Array:
    """Returns a WAV file's samples at the model's rate, or checks an array of them. Raises ConversionError."""
    rate = _sample_rate(language)
    try:
        samples = waveform(audio, rate) if isinstance(audio, Path) else np.asarray(audio)
    except (UnreadableSample, OSError) as failure:
        hint = "For another format, run: ffmpeg -i FILE speech.wav"
        raise invalid(f"{audio} can't be read: {failure}.", hint) from None
    if samples.ndim != 1 or samples.dtype.kind != "f" or not samples.size or not np.isfinite(samples).all():
        raise invalid("The audio must be one channel of finite floats, from -1 to 1.")
    return samples


@dataclass(frozen=True)
class TimestampRules:
    """A segment is a timestamp, some text and a later timestamp. The next starts with a timestamp of its own."""

    first: int  # The token for 0 s. The one before it asks for no timestamps.
    end_of_text: int  # Only special tokens follow it.
    latest_start: int | None

    def __call__(self, scores: Array, new: Sequence[int]) -> Array:
        scores, first = scores.copy(), self.first
        stamps = [token for token in new if token >= first]
        has_closed = len(new) > 1 and new[-1] >= first > new[-2]
        scores[first - 1] = -np.inf
        if not new:
            scores[:first] = -np.inf
            scores[len(scores) if self.latest_start is None else first + self.latest_start + 1 :] = -np.inf
        elif has_closed:
            scores[: self.end_of_text] = scores[first : stamps[-1]] = -np.inf
        else:
            scores[first : len(scores) if new[-1] >= first else stamps[-1] + 1] = -np.inf
        if np.logaddexp.reduce(scores[first:].astype(F64)) > scores[:first].max():
            scores[:first] = -np.inf
        return scores


def _split(tokens: list[int], first: int) -> tuple[list[list[int]], int | None]:
    """Returns a window's whole segments, and the timestamp at which the next window starts if speech was cut off."""
    cuts = [at for at in range(1, len(tokens)) if min(tokens[at - 1 : at + 1]) >= first]
    if not cuts or tokens[-1] >= first > tokens[-2]:
        return [tokens[a:b] for a, b in pairwise([0, *cuts, len(tokens)])], None
    return [tokens[a:b] for a, b in pairwise([0, *cuts])], tokens[cuts[-1] - 1] - first


class Transcriber:
    def __init__(self, generator: Generator, tokenizer: Tokenizer, language: str | None, task: str | None) -> None:
        config, model = generator.config, generator.context.language
        self._generator, self._tokenizer, self._rate = generator, tokenizer, _sample_rate(model)
        assert model.encoder
        self._start, self._window = model.encoder.start_token, model.encoder.shape[0]
        no_timestamps = config.no_timestamps_token_id
        if no_timestamps is None or not config.is_whispers(model.vocabulary) or not generator.stops:
            hint = "Put the model's own generation_config.json into the bundle's folder."
            raise invalid("The bundle's configuration does not name Whisper's special tokens.", hint)
        self._rules = TimestampRules(no_timestamps + 1, min(generator.stops), config.max_initial_timestamp_index)
        self._language = language_code(language) if language else config.default_language
        self._task = task or config.default_task
        codes, tasks = (config.languages, config.task_to_id) if config.languages else (["en"], TASKS[:1])
        if self._language not in (None, *codes):
            raise invalid(f'The model has no language "{self._language}".', f"It has {', '.join(sorted(codes))}.")
        if self._task not in tasks:
            raise invalid(f'The model has no task "{self._task}".', f"It has {', '.join(tasks)}.")

    def segments(self, samples: Array, with_timestamps: bool = False) -> Iterator[Segment]:
        """Yields the transcript as it comes. Without timestamps, audio that fits one window is one segment."""
        context, config, first = self._generator.context, self._generator.config, self._rules.first
        frame, at, language = self._rate // _FRAMES_PER_SECOND, 0, self._language
        has_timestamps = with_timestamps or len(samples) // frame * frame > self._window
        while at == 0 or len(samples) - at >= frame:
            context.encode(window := samples[at : at + self._window])
            language = language or self._detected_language()
            prompt = [self._start]
            prompt += [config.languages[language], config.task_to_id[self._task]] if config.languages else []
            prompt += [] if has_timestamps else [first - 1]
            tokens = self._tokens_after(prompt, has_timestamps)
            parts, resumes_at = _split(tokens, first) if has_timestamps else ([tokens], None)
            for part in parts:
                stamps = [token - first for token in part if has_timestamps and token >= first]
                times = [stamp / _TIMESTAMPS_PER_SECOND for stamp in stamps] or [0]
                end = times[-1] if len(times) > 1 else len(window) / self._rate
                text = self._tokenizer.text_of([token for token in part if token < self._rules.end_of_text])
                yield Segment(round(at / self._rate + times[0], 2), round(at / self._rate + end, 2), text, language)
            at += resumes_at * self._rate // _TIMESTAMPS_PER_SECOND if resumes_at else self._window

    def _detected_language(self) -> str:
        languages, logits = self._generator.config.languages, self._generator.context.start([self._start])
        return max(languages, key=lambda code: logits[languages[code]])

    def _tokens_after(self, prompt: list[int], has_timestamps: bool) -> list[int]:
        generator = self._generator
        room = max(generator.context.language.context_length - len(prompt), 0)
        generator = replace(generator, most=room if generator.most is None else min(generator.most, room))
        tokens = generator.tokens(prompt, rule=self._rules if has_timestamps else None)
        return [token for token in tokens if token not in generator.stops]
