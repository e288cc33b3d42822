"""The scenario for a model with state or several entry points: a stream of calls, from the initial state on.

The source and the bundle each keep their own state, so an error that grows from frame to frame shows.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from copy import copy
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import cycle, islice, tee, zip_longest

import numpy as np

from converters.engines.bundle import EntryCall
from converters.engines.isolation import EngineError, EngineUnavailable
from converters.engines.reference import Arrays, Call, Reference
from converters.importers.state import State
from converters.ir import Array, Graph, Module, Value, parameter
from converters.ir.builder import building
from converters.ir.rewrite import inline_region
from converters.ir.types import is_float
from converters.passes.state import initial_state
from converters.verify import findings
from converters.verify.comparison import Leeway
from converters.verify.judge import Judge, Noise, work_in
from converters.verify.sample_scenario import sample_scenario
from converters.verify.sampler import OWN_INPUTS
from converters.verify.scenario import Check, CheckedCall, Scenario, Subject
from converters.verify.seeded import Seeder

_FRAMES, _SECONDS_FOR_FRAMES = range(4, 49), 3  # For each entry point, by the engine's estimate.
_MOST_GIVEN = 256
_FIRST_HORIZON, _ROUNDS = 16, 4  # The calls that the noise is measured on at first, and the rounds of perturbed runs.

Leeways = Iterator[tuple[dict[str, Leeway], bool]]


@dataclass
class _Stream:
    """The calls so far. It measures their rounding noise on one graph in which the state flows from call to call."""

    state: State
    calls: list[CheckedCall] = field(default_factory=list)
    _measured: dict[int, tuple[Noise, Leeways]] = field(default_factory=dict)

    def place_of(self, inputs: Arrays) -> int | None:
        return next((number for number, call in enumerate(self.calls) if call.inputs is inputs), None)

    def _unrolled(self, count: int) -> tuple[Graph, Arrays]:
        inputs, outputs, arrays, kept = dict[str, Value](), dict[str, Value](), dict[str, Array](), dict[str, Value]()
        with building():
            for number, call in enumerate(self.calls[:count]):
                graph = call.subject.model.graph
                fresh = {name: parameter(x.type) for name, x in graph.inputs.items() if name not in kept}
                inputs |= {f"{number}/{name}": x for name, x in fresh.items()}
                arrays |= {f"{number}/{name}": call.inputs[name] for name in fresh}
                results = inline_region(graph, [(kept | fresh)[name] for name in graph.inputs])
                by_name = dict(zip(graph.outputs, results, strict=True))
                outputs |= {f"{number}/{name}": x for name, x in by_name.items()}
                kept |= {pair.input: by_name[pair.output] for pair in self.state.pairs if pair.output in by_name}
        return Graph(inputs, outputs), arrays

    def noise_at(self, place: int, measure: Callable[[Graph, Arrays], Noise]) -> Noise:
        """Measures the first calls, twice as many each time that `place` lies beyond them."""
        horizon = max(_FIRST_HORIZON, 1 << place.bit_length())
        if horizon not in self._measured:
            noise = measure(*self._unrolled(horizon))
            self._measured[horizon] = noise, tee(noise.leeways(_ROUNDS), 1)[0]
        noise, leeways = self._measured[horizon]
        return _NoiseOfCall(leeways, f"{place}/", noise.has_boundaries)


@dataclass(frozen=True)
class _NoiseOfCall:
    of_stream: Leeways  # Each copy of it starts anew, and computes nothing twice.
    prefix: str
    has_boundaries: bool

    def leeways(self, rounds: int) -> Leeways:
        for leeways, is_shifted in copy(self.of_stream):
            own = {name.removeprefix(self.prefix): x for name, x in leeways.items() if name.startswith(self.prefix)}
            yield own, is_shifted


@dataclass(frozen=True)
class _StreamJudge(Judge):
    """Allows for the rounding noise that the state carries over from earlier calls."""

    stream: _Stream = field(kw_only=True)

    def noise(self, graph: Graph, inputs: Arrays) -> Noise:
        if not (place := self.stream.place_of(inputs)):
            return super().noise(graph, inputs)
        return self.stream.noise_at(place, partial(self.perturbation, float_noise=self.takes_float_noise(graph)))


def _frames(check: Check, base: Sequence[CheckedCall], state: State) -> list[CheckedCall]:
    """Makes a stream of one entry point's samples: it repeats the user's if they are few, or seeds further floats."""
    first, graph = base[0], base[0].subject.model.graph
    seconds = check.bundle.engine.seconds_per_sample(work_in(graph)) + 1e-3
    count = int(np.clip(_SECONDS_FOR_FRAMES / seconds, _FRAMES[0], _FRAMES[-1]))

    def own(sample: Arrays) -> Arrays:
        return {name: x for name, x in sample.items() if name not in state.inputs}

    # A huge or a tiny frame would stay in the state, and hide the errors of the later ones.
    added = [
        x for x in base if x.is_added and (check.samples or not Seeder.is_extreme(own(x.inputs), own(first.inputs)))
    ]
    if check.samples:
        given = [call for call in base if not call.is_added][:_MOST_GIVEN]
        repeats = islice(cycle(given), max(_FRAMES[0] - len(given), 0))
        return [*given, *(replace(call, is_added=True) for call in repeats), *added]
    seeded = (
        first.subject.model.rounded(Seeder(graph, check.seed + n).sample(0)) for n in range(1, count - len(added))
    )
    floats = ({name: x for name, x in sample.items() if is_float(x.dtype) or x.size > 1} for sample in seeded)
    further = (replace(first, call=EntryCall(first.call.entry, {**first.inputs, **x}), is_added=True) for x in floats)
    return [first, *further, *added]


def _is_finite(arrays: Arrays) -> bool:
    return all(np.isfinite(x).all() for x in arrays.values() if is_float(x.dtype))


def _in_order(calls: Sequence[CheckedCall], state: State, initial: Arrays) -> list[CheckedCall]:
    """Runs the calls on the source, each on the state that the earlier ones left. Raises EngineUnavailable."""
    stream, kept, subjects = _Stream(state), dict(initial), dict[Subject, Subject]()
    with ExitStack() as stack:
        sessions: dict[Reference, Call] = {}
        for call in calls:
            old, number = call.subject, len(stream.calls)
            inputs = {name: kept.get(name, x) for name, x in call.inputs.items()}
            try:
                if old.reference not in sessions:
                    sessions[old.reference] = stack.enter_context(old.reference.loaded())
                expected = old.model.rounded(sessions[old.reference](inputs))
            except EngineError as failure:
                if call.is_added:
                    continue
                reason = f"{old.reference.name} can't run call {number} of the stream: {failure}"
                raise EngineUnavailable(reason, OWN_INPUTS) from None
            if call.is_added and _is_finite(kept) and not _is_finite(state.written_in(expected)):
                continue
            kept |= state.written_in(expected)
            settings = {one.name: getattr(old.judge, one.name) for one in fields(Judge)}
            subject = subjects.setdefault(old, replace(old, judge=_StreamJudge(**settings, stream=stream)))
            made, where = EntryCall(call.call.entry, inputs), f" in call {number} of the stream{call.where}"
            stream.calls.append(CheckedCall(made, expected, subject, inputs, call.is_added, where))
    return stream.calls


def _as_the_file_gives(calls: Sequence[CheckedCall], state: State) -> list[CheckedCall]:
    """Takes the expected outputs from the uploaded file itself, whose runtime keeps the variables."""
    from converters.engines.litert import run_in_order

    with suppress(EngineError):  # It refuses to read a variable that has no initial value.
        results = run_in_order([(state.signatures[call.call.entry], call.inputs) for call in calls])
        return [replace(x, expected={**(x.expected or {}), **own}) for x, own in zip(calls, results, strict=True)]
    return list(calls)


def stream_scenario(checks: Mapping[str, Check], state: State) -> Scenario:
    """Builds the scenario from a check for each entry point. These take turns. Raises EngineUnavailable."""

    def named(call: CheckedCall, entry: str) -> CheckedCall:
        where = f', in "{entry}"{call.where}' if len(checks) > 1 else call.where
        return replace(call, call=EntryCall(entry, call.inputs), where=where)

    bases = {entry: sample_scenario(check) for entry, check in checks.items()}
    by_entry = [
        [named(call, entry) for call in (_frames(checks[entry], base.calls, state) if state else base.calls)]
        for entry, base in bases.items()
    ]
    calls = [call for turn in zip_longest(*by_entry) for call in turn if call]
    initial = initial_state(Module({entry: check.module.main for entry, check in checks.items()}), state.pairs)
    (entry, first), *_ = bases.items()

    def public_call() -> CheckedCall | None:
        call = first.public_call() if first.public_call else first.calls[0]
        return call and _in_order([named(call, entry)], state, initial)[0]

    if state:
        calls = _in_order(calls, state, initial)
        calls = _as_the_file_gives(calls, state) if state.signatures else calls
    are_given = any(base.are_given for base in bases.values())
    notes = [note for base in bases.values() for note in base.notes]
    for check, base in zip(checks.values(), bases.values(), strict=True):
        if state and sum(not x.is_added for x in base.calls) > _MOST_GIVEN and not base.notes:
            notes.append(findings.samples_left_out(_MOST_GIVEN, len(check.samples or ())))
    return Scenario(calls, are_given, public_call if are_given else None, notes, first.gaps)
