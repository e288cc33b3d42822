"""Compares a model, on its own runtime, with results that were computed elsewhere."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from converters.engines.isolation import EngineError
from converters.importers.formats import open_source
from converters.ir import Array, TensorType
from converters.ir.types import BF16
from converters.verify.comparison import compare, default_tolerance
from converters.verify.judge import Judge, Trial


def differences_from(model: Path, runs: Sequence[tuple[Sequence[Array], Sequence[Array]]]) -> str | None:
    """Describes how the model departs from the runs, or returns None if it doesn't.

    Each run has inputs and expected outputs, in the model's order.
    """
    source = open_source(model)
    if (len(runs[0][0]), len(runs[0][1])) != (len(source.inputs), len(source.outputs)):
        return f"it has {len(source.inputs)} inputs and {len(source.outputs)} outputs."
    samples = [{one.name: x for one, x in zip(source.inputs, inputs, strict=True)} for inputs, _ in runs]
    try:
        results = source.references[0].run_all(samples)
    except EngineError as failure:
        return f"{source.references[0].name} can't run it: {failure}"
    graph, refusals = source.import_graph({name: TensorType(x.dtype, x.shape) for name, x in samples[0].items()})
    dtypes = [x.dtype for x in (*runs[0][1], *(graph.all_ops if graph else ()))]
    tolerance = default_tolerance([*dtypes, BF16] if source.has_bfloat16 else dtypes)
    for inputs, actual, (_, outputs) in zip(samples, results, runs, strict=True):
        expected = dict(zip(source.outputs, outputs, strict=True))
        if graph is None or any(found.severity == "error" for found in refusals):  # Its rounding can't be measured.
            judged = [compare(name, np.asarray(actual[name]), x, tolerance) for name, x in expected.items()]
        else:
            judged = Judge(graph, tolerance).with_leeway(Trial(inputs, expected, actual))
        if wrong := next((output for output in judged if not output.passed), None):
            return f'in output "{wrong.name}", {wrong.mismatched:,} of {wrong.elements:,} elements are off.'
    return None
