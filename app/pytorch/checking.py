"""Runs an export on ONNX Runtime, and compares it with the results that the exporter saved from PyTorch."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from converters.engines.isolation import EngineError
from converters.engines.onnx.runtimes import reference_for_export
from converters.engines.reference import Arrays, Call
from converters.formats.exports import language_files
from converters.formats.npz import load_arrays
from converters.ir import Array
from converters.manifest.language import PAST, PRESENT
from converters.pipeline.comparing import differences_from
from converters.verify.prompt_scenario import IN_FLOAT32
from converters.verify.prompts import centered

_SOURCE = "source."


def saved_runs(folder: Path) -> list[tuple[list[Array], list[Array]]]:
    """Reads inputs_N.npz and outputs_N.npz, whose arrays are in the order of the model's inputs and outputs."""
    sides = (
        [list(load_arrays(x).values()) for x in sorted(folder.glob(f"{side}_*.npz"))] for side in ("inputs", "outputs")
    )
    return list(zip(*sides, strict=True))


def _renamed(arrays: Arrays, old: str, new: str) -> dict[str, Array]:
    return {new + name.removeprefix(old): x for name, x in arrays.items() if name.startswith(old)}


def _logits(sequence: Arrays, tokens: Arrays, state: Arrays, call: Call) -> Array:
    """Feeds the tokens through the cache, call by call. Returns the logits at the sequence's chosen positions."""
    rows, positions, ends = [], sequence["positions"], sequence["ends"]
    for start, end in zip([0, *ends], ends, strict=False):
        outputs = call({**state, **{name: x[:, start:end] for name, x in tokens.items()}})
        state = {**state, **_renamed(outputs, PRESENT, PAST)}
        rows.append(outputs["logits"][:, positions[(start <= positions) & (positions < end)] - start])
    return np.concatenate(rows, axis=1)


def _generated(export: Path, sequences: Sequence[Arrays], empty_state: Arrays) -> Iterator[Array]:
    files = language_files([path.name for path in export.iterdir()])
    assert files
    decoder = reference_for_export(lambda: export / files.decoder)
    assert decoder.session
    tokens: list[dict[str, Array]] = [{"input_ids": sequence["ids"]} for sequence in sequences]
    states = [{name: x.repeat(len(one["ids"]), axis=0) for name, x in empty_state.items()} for one in sequences]
    if embedder := files.embedder:
        tokens = reference_for_export(lambda: export / embedder).run_all(tokens)
    if encoder := files.encoder:
        sources = [_renamed(sequence, _SOURCE, "") for sequence in sequences]
        encoded = reference_for_export(lambda: export / encoder).run_all(sources)
        for state, source, outputs in zip(states, sources, encoded, strict=True):
            state |= _renamed(outputs, PRESENT, PAST) | _renamed(source, "attention_mask", "encoder_attention_mask")
    with decoder.session() as session:
        for arguments in zip(sequences, tokens, states, strict=True):
            yield session.host(partial(_logits, *arguments))


def _logit_difference(sequence: Arrays, logits: Array) -> str | None:
    actual, expected = centered(logits, like=sequence["logits"]), centered(sequence["logits"])
    errors, peaks = np.abs(actual - expected).max(axis=(0, 2)), np.abs(expected).max(axis=(0, 2))
    if (is_close := errors <= IN_FLOAT32 * peaks).all():
        return None
    first = int(is_close.argmin())
    where = f"at position {sequence['positions'][first]} of {sequence['ends'][-1]}"
    return f"{where}, its logits are off by {errors[first]:.3g}, and the largest is {peaks[first]:.3g}."


def export_difference(export: Path, expected: Path) -> str | None:
    """Describes how the export of a Hugging Face model departs from transformers, or returns None if it doesn't."""
    if runs := saved_runs(expected):
        return next(filter(None, (differences_from(export / "model.onnx", [run]) for run in runs)), None)
    sequences = [dict(load_arrays(path)) for path in sorted(expected.glob("sequence_*.npz"))]
    try:
        logits = list(_generated(export, sequences, load_arrays(expected / "empty_state.npz")))
    except EngineError as failure:
        return f"ONNX Runtime can't run it: {failure}"
    return next(filter(None, map(_logit_difference, sequences, logits)), None)
