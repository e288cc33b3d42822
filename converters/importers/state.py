"""Finds a model's state: the pairs that the option `state` names, and the variables of its file."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from converters.diagnostics import Code, Diagnostic, first_few, warning
from converters.engines.reference import Arrays, Reference
from converters.importers.source import FileSource, Source
from converters.ir import Array
from converters.options import Options, suggestion
from converters.passes.state import StatePair, invalid_state

if TYPE_CHECKING:
    from converters.engines.litert import Signature


@dataclass(frozen=True)
class State:
    pairs: Sequence[StatePair] = ()
    # By entry point, the uploaded file itself, if its own runtime keeps this very state.
    signatures: Mapping[str, "Signature"] = field(default_factory=dict)
    notes: Sequence[Diagnostic] = ()

    def __bool__(self) -> bool:
        return bool(self.pairs)

    @property
    def inputs(self) -> set[str]:
        return {pair.input for pair in self.pairs}

    @property
    def outputs(self) -> set[str]:
        return {pair.output for pair in self.pairs}

    def written_in(self, outputs: Arrays) -> dict[str, Array]:
        return {pair.input: np.asarray(outputs[pair.output]) for pair in self.pairs if pair.output in outputs}

    def stream(
        self, reference: Reference, frames: Sequence[Arrays], initial: Arrays
    ) -> Iterator[tuple[Arrays, Arrays]]:
        """Yields each frame with the state that it meets, and its outputs. Raises EngineError."""
        kept = dict(initial)
        with reference.loaded() as run:
            for frame in frames:
                outputs = run(inputs := {**frame, **kept})
                yield inputs, outputs
                kept |= {name: x for name, x in self.written_in(outputs).items() if name in initial}


def _named_pairs(sources: Sequence[Source], wanted: Mapping[str, str]) -> Iterator[StatePair]:
    """Yields the option's pairs. A star in both names stands for the same text."""
    inputs = {one.name: source for source in sources for one in source.inputs}
    outputs = dict.fromkeys(name for source in sources for name in source.outputs)
    for pattern, target in wanted.items():
        expression = re.compile("(.*)".join(map(re.escape, pattern.split("*", 1))), re.DOTALL)
        if not (matches := list(filter(None, map(expression.fullmatch, outputs)))):
            is_swapped = pattern in inputs and target in outputs
            hint = "The output comes first, and then its input." if is_swapped else suggestion(pattern, outputs)
            raise invalid_state(f'the model has no output "{pattern}"', hint)
        for match in matches:
            if (name := target.replace("*", match[1], 1) if match.groups() else target) not in inputs:
                raise invalid_state(f'the model has no input "{name}"', suggestion(name, inputs))
            _, zero_point = inputs[name].input_grid(name) or (None, 0)
            yield StatePair(match[0], name, np.array(zero_point))


def constant_variables(source: FileSource, sources: Sequence[Source]) -> dict[str, Array]:
    """Returns the variables that `source` reads and none of `sources` assigns."""
    outputs = {name for other in sources for name in other.outputs}
    constant = {pair.input: pair.initial for pair in source.variables if pair.output not in outputs}
    return {
        one.name: np.broadcast_to(constant[one.name], np.array(one.dims, int)).astype(one.dtype)
        for one in source.inputs
        if one.name in constant
    }


def find_state(sources: Mapping[str, Source], options: Options) -> State:
    """Returns the state of the entry points that `sources` are. Raises ConversionError."""
    all_sources = list(sources.values())
    inputs = {one.name for source in all_sources for one in source.inputs}
    own = {x.output: x for source in all_sources for x in source.variables if x.output in source.outputs}
    own = {name: pair for name, pair in own.items() if pair.input in inputs}
    if own and (why := options.why_stateless):
        names = first_few([f'"{pair.input}"' for pair in own.values()])
        message = f"The model's variables ({names}) are inputs and outputs of the artifact, since {why}."
        start = "the file's initial value" if any(x.initial.any() for x in own.values()) else "zeros"
        hint = f'Start each with {start}, and then pass in its output "NAME/next" of the call before.'
        return State(notes=[warning(Code.EXPLICIT_STATE, message, hint)])
    pairs = list(({pair.output: pair for pair in _named_pairs(all_sources, options.state)} | own).values())
    for source in all_sources:
        fed = [pair.input for pair in pairs if pair.output in source.outputs]
        if twice := next((name for name in fed if fed.count(name) > 1), None):
            raise invalid_state(f'several outputs are paired with input "{twice}"', "Choose one of them.")
    is_as_uploaded = not (options.state or options.fixed_inputs or options.preprocess or options.quantize)
    signatures = {name: source.signature for name, source in sources.items() if source.signature and is_as_uploaded}
    is_one_file = len(signatures) == len(sources) and len({x.path for x in signatures.values()}) == 1
    return State(pairs, signatures if is_one_file else {})
