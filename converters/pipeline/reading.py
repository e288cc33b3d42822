"""Imports a source once, with a symbol for each dimension that stays open."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from converters.diagnostics import Code, ConversionError, NodeError, error, warning
from converters.engines.inputs import matched_to
from converters.engines.isolation import EngineError
from converters.engines.reference import Arrays
from converters.importers.bound_model import seeded_references
from converters.importers.open_inputs import bounded_inputs, open_dimension_names, open_inputs, without_used_sizes
from converters.importers.run_time import RunTime
from converters.importers.samples.stored import StoredSample
from converters.importers.source import Source
from converters.importers.state import State
from converters.ir import Module, Origin, TensorType
from converters.ir.builder import current_builder
from converters.ir.module import own_outputs
from converters.ir.symbols import Constraint
from converters.ir.types import I32
from converters.manifest import Manifest
from converters.options import Options, suggestion
from converters.passes import PassContext
from converters.passes.interface import describe_tensors
from converters.passes.state import initial_state
from converters.targets.compiler import Compiler

_BOUND_THEM = 'Bound the dimensions with "max_dims", without "dynamic".'
_FIRST_SEED = 2  # The quantizer takes an input of zeros and ones for a mask.


def import_model(
    source: Source,
    samples: Sequence[Arrays] | None,
    compiler: Compiler[Any],
    run_time: RunTime,
    context: PassContext,
    state: State,
) -> tuple[Module, Sequence[Arrays] | None]:
    """Returns the module, and the samples in its types. Refused nodes are opaque ops, and errors in `context`."""
    options, symbols = without_used_sizes(source, compiler.options), run_time.symbols
    stays_open = compiler.keeps_dimensions_open
    if source.module:
        types = {name: x.type for name, x in source.module.main.inputs.items()}
    else:
        shapes = {name: np.shape(x) for name, x in samples[0].items()} if samples else {}
        types, notes = (open_inputs if stays_open else bounded_inputs)(source, options, shapes, symbols)
        context.diagnostics += notes
    taken = {name: type for name, type in types.items() if name not in state.inputs}
    samples = samples and [_matched(taken, sample, source) for sample in samples]
    is_dynamic = stays_open and bool(symbols.examples)
    run_time.instead_of_measuring = _BOUND_THEM if is_dynamic else compiler.instead_of_measuring
    module = source.module or _imported(source, types, compiler, run_time, context)
    if is_dynamic:
        context.diagnostics += [x.origin.blame(NodeError("its result is random", _BOUND_THEM)) for x in module.draws]
    if samples and module.seed:
        samples = [{module.seed: np.array([n], I32), **sample} for n, sample in enumerate(samples, _FIRST_SEED)]
    describe_interface(module, source, context.manifest)
    return module, samples


def with_state(samples: Sequence[Arrays], source: Source, module: Module, state: State) -> Sequence[Arrays]:
    """Completes the frames of a stream with the state in which the source's own runtime takes each."""
    reference = seeded_references(source, module)[0]
    try:
        return [inputs for inputs, _ in state.stream(reference, samples, initial_state(module, state.pairs))]
    except EngineError as failure:
        message = f"{reference.name} can't run the samples as a stream: {failure}"
        raise ConversionError(error(Code.INVALID_INPUTS, message, "Check that they are valid inputs.")) from None


def _matched(types: Mapping[str, TensorType], sample: Arrays, source: Source) -> Arrays:
    """Casts a sample to the inputs' types. One that lies in files stays there."""
    matched = matched_to(types, sample, source.bfloat16_edges)
    return sample.replaced_by(matched) if isinstance(sample, StoredSample) else matched


def describe_interface(module: Module, source: Source, manifest: Manifest) -> None:
    """Lists the inputs and outputs in the manifest, without the extra outputs of a graph with refused nodes."""
    outputs = {name: x for name, x in own_outputs(module.main).items() if name in source.outputs}
    manifest.inputs, manifest.outputs = (
        describe_tensors(x, source.bfloat16_edges) for x in (module.main.inputs, outputs)
    )
    manifest.seed = module.seed


def _imported(
    source: Source, types: Mapping[str, TensorType], compiler: Compiler[Any], run_time: RunTime, context: PassContext
) -> Module:
    given = set(run_time.symbols.examples)

    def note_pin(equality: Constraint) -> None:
        if len(names := equality.slack.names) == 1 and names[0] in given and equality.slack.is_linear:
            origin = next(iter(current_builder().origins), Origin("?", "Node"))
            hint = f"Bind it (--dim {names[0]}=N), or export the model without that size built in."
            found = origin.blame(
                NodeError(f"it only works if {equality}, so that stays fixed", hint, Code.PINNED_DIMENSION)
            )
            context.diagnostics.append(found.model_copy(update={"severity": "warning"}))
            given.remove(names[0])

    run_time.symbols.on_equality = note_pin
    module, refusals = source.import_module(types, run_time, compiler.needs_grids)
    context.diagnostics += refusals
    if module is None:
        raise ConversionError
    return module


def check_bounds_are_used(source: Source, options: Options, run_time: RunTime, context: PassContext) -> None:
    """Reports each name in `max_dims` that the model lacks.

    That is an error if the name may be a misspelling: the model has a size that no option settles, which would silently
    be fixed or unbounded. Otherwise it is a warning, since a batch gives one set of options to many models.
    """
    sizes = [*open_dimension_names(source.inputs, options), *sorted(run_time.asked_for)]
    unsettled = [name for name in sizes if name not in options.dims and name not in options.max_dims]
    may_be_misspelled = bool(unsettled) and not context.errors  # After a refusal, some nodes have not asked.
    for name in (name for name in options.max_dims if name not in (*sizes, *run_time.symbols.examples)):
        message, hint = f'Option "max_dims": no dimension or node is named "{name}".', suggestion(name, sizes)
        if may_be_misspelled:
            hint += f' If it is meant for another model, give "{unsettled[0]}" a size or a bound of its own.'
        context.diagnostics.append((error if may_be_misspelled else warning)(Code.INVALID_OPTION, message, hint))
