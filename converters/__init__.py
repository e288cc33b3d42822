"""Converts models and runs the results. Importing this package is cheap: compilers load on first use."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from converters.version import __version__

if TYPE_CHECKING:
    from converters.ir import Array
    from converters.pipeline.generation.context import Context
    from converters.pipeline.generation.speech import Segment
    from converters.pipeline.loaded import LoadedBundle
    from converters.report import Report

__all__ = ["__version__", "context", "convert", "generate", "load", "run", "transcribe"]


def convert(
    model: Path | str,
    target: str,
    out: Path | str,
    *,
    inputs: Path | str | Mapping[str, Array] | None = None,
    **options: Any,
) -> Report:
    """Writes the artifacts, the IR of each stage and report.json into `out`. A refusal is returned as a report too.

    `inputs` are sample inputs for verification: arrays by name, or the path of an .npz file, a folder or an archive.
    A failure never replaces a good bundle in `out`: its files then go into `out/failed`.
    """
    from converters.delivery.bundle_folder import BundleFolder
    from converters.delivery.output_folder import FileConflict
    from converters.pipeline.convert import run_pipeline
    from converters.report import Report

    samples = Path(inputs) if isinstance(inputs, str) else inputs
    folder = BundleFolder(Path(out), Path(model), samples if isinstance(samples, Path) else None)
    try:
        folder.require_room_for(target, options)
        return folder.deliver(lambda staging: run_pipeline(Path(model), target, staging, options, samples))[0]
    except FileConflict as conflict:
        return Report(target=target).fail(*conflict.diagnostics)


def run(out: Path | str, inputs: Path | str | Mapping[str, Array], entry: str | None = None) -> dict[str, Array]:
    """Runs the artifact in `out` on its target's engine, by the source's names and types.

    It takes what `convert` does as `inputs`. The outputs of several samples are stacked along a new first axis.
    For a model with state they are one stream, from the initial state on. `entry` names one of several entry points.
    Raises ConversionError when the folder or the inputs are wrong, and EngineError when the engine fails.
    """
    from converters.delivery.output_folder import reading
    from converters.pipeline.running import run_bundle

    with reading(Path(out)):
        return run_bundle(Path(out), Path(inputs) if isinstance(inputs, str) else inputs, entry)[0]


@contextmanager
def load(out: Path | str) -> Iterator[LoadedBundle]:
    """Keeps the artifact in `out` loaded, with its state, for one call after another. It raises as `run` does.

    A conversion into `out` waits until the block has ended.
    """
    from converters.delivery.output_folder import reading
    from converters.pipeline.loaded import LoadedBundle
    from converters.targets.bundles import open_bundle

    with reading(Path(out)):
        loaded = LoadedBundle(open_bundle(Path(out)))
        try:
            yield loaded
        finally:
            loaded.reset()


@contextmanager
def context(out: Path | str) -> Iterator[Context]:
    """Loads the language model in `out`, for a loop of your own. It raises as `run` does."""
    from converters.delivery.output_folder import reading
    from converters.pipeline.generation.context import open_context

    with reading(Path(out)), open_context(Path(out)) as loaded:
        yield loaded


def generate(
    out: Path | str,
    token_ids: Sequence[int] = (),
    max_new_tokens: int | None = 128,
    *,
    source: Sequence[int] | Array | None = None,
    embeddings: Array | None = None,
    temperature: float | None = 0,
    top_k: int | None = 0,
    top_p: float | None = 1,
    min_p: float | None = 0,
    repetition_penalty: float | None = 1,
    seed: int | None = None,
    stop_tokens: Collection[int] | None = None,
) -> list[int]:
    """Continues a prompt with the language model in `out`, which the option `llm` made, and returns the new tokens.

    Decoding is greedy, unless there is a `temperature`. A setting of None means the model's own. It ends early when the
    context is full, or with one of `stop_tokens`. `source` goes to the model's encoder, and the prompt is then its
    start token by default. `embeddings` has a row for each token that is -1. It raises as `run` does.
    """
    from converters.formats.generation_config import generation_config
    from converters.pipeline.generation.sampler import Sampler
    from converters.pipeline.generation.tokens import Generator

    with context(out) as loaded:
        config, language = generation_config(Path(out)), loaded.language
        filters = {"top_k": top_k, "top_p": top_p, "min_p": min_p}
        sampling = config.sampling(temperature=temperature, repetition_penalty=repetition_penalty, **filters)
        if source is not None:
            loaded.encode(source)
        if language.encoder and not len(token_ids):
            token_ids = [language.encoder.start_token]
        stops = language.stop_tokens if stop_tokens is None else stop_tokens
        generator = Generator(loaded, config, Sampler(sampling, seed), stops, max_new_tokens)
        return list(generator.tokens(token_ids, embeddings))


def transcribe(
    out: Path | str,
    audio: Path | str | Array,
    *,
    language: str | None = None,
    task: str | None = None,
    timestamps: bool = False,
) -> list[Segment]:
    """Transcribes a WAV file, or mono samples at the model's rate, with the Whisper bundle in `out`.

    `language` is a code such as "de", and is detected by default. `task="translate"` gives English. `timestamps`
    divides short audio into segments too. It raises as `run` does.
    """
    from converters.formats.generation_config import generation_config
    from converters.formats.tokenizer import Tokenizer
    from converters.pipeline.generation.sampler import Sampler
    from converters.pipeline.generation.speech import Transcriber, samples_of
    from converters.pipeline.generation.tokens import Generator

    with context(out) as loaded:
        samples = samples_of(Path(audio) if isinstance(audio, str) else audio, loaded.language)
        config = generation_config(Path(out))
        generator = Generator(loaded, config, Sampler(config.sampling()), loaded.language.stop_tokens)
        return list(Transcriber(generator, Tokenizer(Path(out)), language, task).segments(samples, timestamps))
