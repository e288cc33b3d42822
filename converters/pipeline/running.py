"""Runs a bundle on whatever a conversion takes as samples."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from converters.diagnostics import Code, ConversionError, Diagnostic, error
from converters.engines.bundle import Bundle, artifact_type
from converters.engines.reference import Arrays
from converters.importers.samples.arrays import split_samples
from converters.importers.samples.given import Interface
from converters.importers.samples.reading import read_samples
from converters.importers.signature import DeclaredInput
from converters.ir import Array
from converters.manifest import Manifest
from converters.options import Options
from converters.pipeline.generation.tokens import last_logits
from converters.targets.bundles import open_bundle

# The engine loads the artifact anew for each group of samples, so a group has at least this much of both.
_GROUP_SAMPLES, _GROUP_BYTES = 64, 64 << 20


def _interface(bundle: Bundle, entry: str | None, folder: Path) -> Interface:
    manifest, padding = bundle.manifest, bundle.manifest.padding
    inputs = [
        DeclaredInput(x.name, np.dtype(x.dtype), tuple(x.symbolic_shape or x.padded_shape or x.shape))
        for x in (bundle.inputs_of(entry) if entry else manifest.inputs)
        if x.name not in (manifest.seed, padding and padding.sizes)
    ]
    bounds = {one.name: one.most for one in padding.input_dimensions} if padding else {}
    return Interface(inputs, manifest.preprocess, folder, bounds, takes_prompts=manifest.language is not None)


def _stacked(results: Sequence[Arrays]) -> dict[str, Array]:
    """Stacks each output along a new first axis. One whose shape varies becomes NAME/0, NAME/1 and so on."""
    stacked: dict[str, Array] = {}
    for name in results[0]:
        arrays = [one[name] for one in results]
        is_regular = len({x.shape for x in arrays}) == 1
        stacked |= {name: np.stack(arrays)} if is_regular else {f"{name}/{n}": x for n, x in enumerate(arrays)}
    return stacked


def _groups(samples: Sequence[Arrays], manifest: Manifest) -> Iterator[list[Arrays]]:
    """Divides the samples into runs of the engine. A stream is one run, since each starts from the initial state."""
    padded = sum(artifact_type(x).nbytes for x in (*manifest.inputs, *manifest.outputs))
    group: list[Arrays] = []
    size = 0
    for sample in samples:
        if len(group) >= _GROUP_SAMPLES and size >= _GROUP_BYTES and not manifest.state:
            yield group
            group, size = [], 0
        group.append(sample)
        size += max(padded, sum(np.asarray(x).nbytes for x in sample.values()))
    yield group


def run_bundle(
    folder: Path, inputs: Path | Mapping[str, Array], entry: str | None = None
) -> tuple[dict[str, Array], list[Diagnostic]]:
    """Returns the outputs, stacked if there are several samples, and the warnings about the samples."""
    bundle = open_bundle(folder)
    if bundle.manifest.language and entry:
        message = "A language model's entry points are called for you."
        raise ConversionError(error(Code.INVALID_OPTION, message, "Leave the entry point out, and give token ids."))
    entry = None if bundle.manifest.language else bundle.entry_named(entry)
    interface = _interface(bundle, entry, folder)
    with tempfile.TemporaryDirectory() as scratch:
        given = read_samples(inputs, interface, Path(scratch))
        if entry is None:
            return last_logits(folder, given.samples or [given.stacked or {}]), given.notes
        samples, arrays = given.samples, given.stacked or {}
        if not samples and not all(one.name in arrays for one in interface.inputs):
            return bundle.run_all([arrays], entry)[0], given.notes  # It names what is missing.
        if not samples:
            own = {one.name: arrays[one.name] for one in interface.inputs}
            samples = [{**arrays, **sample} for sample in split_samples(interface.inputs, own, Options())]
        results = [outputs for group in _groups(samples, bundle.manifest) for outputs in bundle.run_all(group, entry)]
    return (results[0] if len(results) == 1 else _stacked(results)), given.notes
