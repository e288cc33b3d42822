"""Verifies an artifact with open dimensions, at several sizes."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from converters.diagnostics import Code, ConversionError, warning
from converters.execution import describe_interface, describe_source
from converters.importers.source import Source
from converters.ir import Array, Graph, TensorType
from converters.ir.symbols import Symbols, size_at
from converters.report import Report
from converters.targets.backend import Backend
from converters.verify.verification import verify

Sizes = dict[str, int]


def _other_sizes(symbols: Symbols, first: Sizes) -> Iterator[Sizes]:
    """The least that the constraints allow, where special cases lurk, and one with odd sizes that all differ."""
    examples = symbols.examples
    least = [
        {name: max(symbols.ranges[name][0], n if x > 8 else 1) for name, x in examples.items()} for n in range(1, 65)
    ]
    odd = [{name: x + 1 + 2 * n * spread for n, (name, x) in enumerate(examples.items())} for spread in (1, 0)]
    scaled = [{name: x * up // down or 1 for name, x in examples.items()} for up, down in ((3, 2), (2, 1), (1, 2))]
    nudged = [{name: max(x + step, 1) for name, x in examples.items()} for step in (-1, 1)]
    single = [examples | {name: x + 1} for name, x in examples.items()]
    seen = [first]
    for candidates in (least, itertools.chain(odd, scaled, nudged, single)):
        if found := next((x for x in candidates if x not in seen and symbols.allow(x)), None):
            seen.append(found)
            yield found


def verify_at_sizes(
    report: Report,
    out: Path,
    backend: Backend[Any],
    source: Source,
    imported: Graph,
    samples: Mapping[str, Array] | None,
    symbols: Symbols,
) -> Mapping[str, Array] | None:
    """The report gets the run that fared worst. Inputs are seeded from a static import, but only the artifact runs."""
    first = dict(symbols.examples)
    for name, sample in (samples or {}).items():
        given = dict(zip(imported.inputs[name].shape, sample.shape, strict=True))
        first |= {x: given[size] for x in first if (size := symbols.size(x, 0)) in given}
    runs, inputs = [], {}
    for sizes in (first, *_other_sizes(symbols, first)):
        types = {x: TensorType(v.dtype, tuple(size_at(n, sizes) for n in v.shape)) for x, v in imported.inputs.items()}
        static, found = source.import_graph(types)
        if static is None or any(one.severity == "error" for one in found):
            raise ConversionError(*found)
        runs.append(run := Report(target=report.target))
        describe_source(run, static, source)
        describe_interface(run, static, backend)
        inputs[id(run)] = verify(run, out, backend, source, static, samples if sizes is first else None)
        run.verification.sizes = [sizes]
        where = ", ".join(f"{name}={size}" for name, size in sizes.items())
        report.diagnostics += [x.model_copy(update={"message": f"At {where}: {x.message}"}) for x in run.diagnostics]

    def badness(run: Report) -> tuple[int, float]:
        ratios = (output.error_ratio or 0 for output in run.verification.outputs)
        return ["passed", "unavailable", "failed"].index(run.verification.status), max(ratios, default=0)

    sizes_run = [run.verification.sizes[0] for run in runs]
    report.verification = (worst := max(runs, key=badness)).verification.model_copy(update={"sizes": sizes_run})
    if len(runs) == 1:
        message = "The constraints on the open dimensions left no second size to verify at."
        report.diagnostics.append(warning(Code.VERIFICATION_INCONCLUSIVE, message, "Bind them, or drop `dynamic`."))
    return inputs[id(worst)]
