"""Converts models and runs the results. Importing this package is cheap: compilers load on first use."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from converters.version import __version__

if TYPE_CHECKING:
    from converters.ir import Array
    from converters.report import Report

__all__ = ["__version__", "convert", "generate", "run"]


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


def run(out: Path | str, inputs: Path | str | Mapping[str, Array]) -> dict[str, Array]:
    """Runs the artifact in `out` on its target's engine, by the source's names and types.

    It takes what `convert` does as `inputs`. The outputs of several samples are stacked along a new first axis.
    Raises ConversionError when the folder or the inputs are wrong, and EngineError when the engine fails.
    """
    from converters.delivery.output_folder import reading
    from converters.pipeline.running import run_bundle

    with reading(Path(out)):
        return run_bundle(Path(out), Path(inputs) if isinstance(inputs, str) else inputs)[0]


def generate(
    out: Path | str,
    token_ids: Sequence[int],
    max_new_tokens: int = 128,
    *,
    temperature: float = 0,
    seed: int | None = None,
    stop_tokens: Collection[int] | None = None,
) -> list[int]:
    """Continues a prompt with the language model in `out`, which the option `llm` made, and returns the new tokens.

    Decoding is greedy, unless there is a `temperature`. It ends early when the context is full, or with one
    of `stop_tokens`, which by default are the model's own. It raises as `run` does.
    """
    from converters.delivery.output_folder import reading
    from converters.pipeline.generation import chooser, generated_tokens

    with reading(Path(out)):
        return list(generated_tokens(Path(out), token_ids, max_new_tokens, chooser(temperature, seed), stop_tokens))
