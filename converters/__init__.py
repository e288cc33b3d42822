"""Converts models and runs the results. Importing this package is cheap: compilers load on first use."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from converters.version import __version__

if TYPE_CHECKING:
    from converters.ir import Array
    from converters.report import Report

__all__ = ["__version__", "convert", "run"]


def convert(
    model: Path | str,
    target: str,
    out: Path | str,
    *,
    inputs: Path | str | Mapping[str, Array] | None = None,
    **options: Any,
) -> Report:
    """Writes the artifacts, the IR of each stage and report.json into `out`. A refusal is a report too.

    `inputs` are sample inputs for verification: arrays by name, or the path of an .npz file.
    """
    from converters.pipeline import run_pipeline

    return run_pipeline(Path(model), target, Path(out), options, Path(inputs) if isinstance(inputs, str) else inputs)


def run(out: Path | str, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Runs the artifact in `out` on its target's engine, by the source's names and types.

    Raises ConversionError when the folder or the inputs are wrong, and EngineError when the engine fails.
    """
    from converters.targets.bundles import open_bundle

    return open_bundle(Path(out)).run_as_the_source(inputs)
