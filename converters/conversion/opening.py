"""Opens a model and its samples as the options ask: cut, and with its fixed inputs as constants."""

from collections.abc import Mapping
from pathlib import Path

from converters.engines.reference import Arrays
from converters.formats.npz import load_arrays
from converters.importers.fixed_inputs import fixed_values, without_fixed
from converters.importers.formats import open_source
from converters.importers.source import Cut, Source
from converters.ir import Array
from converters.options import Options

Samples = Path | Mapping[str, Array] | None


def open_model(path: Path, options: Options, samples: Samples) -> tuple[Source, Arrays | None]:
    source = open_source(path, Cut(options.cut_inputs, options.cut_outputs))
    arrays = load_arrays(samples) if isinstance(samples, Path) else samples
    if not options.fixed_inputs:
        return source, arrays
    fixed = fixed_values(source, options)
    return source.with_fixed_inputs(fixed), None if arrays is None else without_fixed(arrays, fixed)
