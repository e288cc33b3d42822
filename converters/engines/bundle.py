"""A bundle: an artifact's files, its engine, and how the source's inputs and outputs map to its own."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from converters.diagnostics import Code, ConversionError, Diagnostic, error, first_few
from converters.engines.engine import Engine, Run, Tensors
from converters.engines.inputs import Wanted, matched_to
from converters.engines.isolation import EngineError
from converters.engines.padding import by_name, failed_check, padded_inputs, true_outputs
from converters.engines.reference import Arrays
from converters.ir import Array, DType, TensorType, constant, ops
from converters.ir.module import MAIN
from converters.ir.types import BF16, F32, Scalar, converted, is_float
from converters.manifest import Manifest, TensorInfo
from converters.options import suggestion


def artifact_type(info: TensorInfo) -> TensorType:
    return TensorType(np.dtype(info.artifact_dtype), tuple(info.shape))


def _value_type(info: TensorInfo) -> np.dtype[Any]:
    """Returns the type of the stored values. A target without unsigned types declares them as signed."""
    stored = artifact_type(info).dtype
    return np.dtype(f"u{stored.itemsize}") if np.dtype(info.dtype).kind == "u" else stored


def to_artifact(info: TensorInfo, array: Array) -> Array:
    if info.scale is not None:
        array = array.astype(F32)
        grid = constant(info.scale, F32), constant(info.zero_point or 0, artifact_type(info).dtype)
        return np.array(ops.quantize(constant(array), *grid, ties_away=info.ties_away).array, order="C")
    narrowed = converted(array, _value_type(info))
    if narrowed is None:
        message = f'Input "{info.name}" has values that do not fit {_value_type(info)}, its type in the artifact.'
        raise ConversionError(error(Code.INVALID_INPUTS, message, "Use a target that keeps 64-bit types."))
    return np.asarray(narrowed.view(info.artifact_dtype), order="C")


def from_artifact(info: TensorInfo, array: Array) -> Array:
    if info.scale is not None:
        return np.asarray((array.astype(np.float32) - (info.zero_point or 0)) * np.float32(info.scale), info.dtype)
    with np.errstate(over="ignore"):  # A float16 result that was computed in float32.
        return array.view(_value_type(info)).astype(info.dtype)


def start_of(array: Array, shape: Sequence[int]) -> Array:
    """Returns the part of a bundle's tensor that an entry point with a smaller shape uses."""
    return array.reshape(-1)[: math.prod(shape)].reshape(shape)


def with_seed(inputs: Mapping[str, Array], name: str | None) -> Mapping[str, Array]:
    """Adds the seed input, which users may leave out or give as one number."""
    return {**inputs, name: np.reshape(inputs.get(name, 0), -1)} if name else inputs


def call_selected_entry(
    manifest: Manifest,
    inputs: Tensors,
    outputs: Sequence[TensorType],
    call: Callable[[str, Arrays, Sequence[str]], Tensors],
) -> Tensors:
    """Serves an engine whose entry points take and return only their own tensors. The last input selects one.

    `call` gets that entry point's name, its inputs, and the names of its outputs.
    """
    given = dict(zip((info.name for info in manifest.inputs), inputs, strict=True))
    number = inputs[-1] if len(manifest.entries) > 1 else 0
    name, entry = next(pair for pair in manifest.entries.items() if pair[1].number == number)
    own = {key: start_of(given[key], shape) for key, shape in entry.inputs.items()}
    pairs = zip(manifest.outputs, outputs, strict=True)
    results = {info.name: np.zeros(type.static_shape, type.dtype) for info, type in pairs}
    for key, x in zip(entry.outputs, call(name, own, entry.outputs), strict=True):
        start_of(results[key], x.shape)[...] = x
    return list(results.values())


class EntryCall(NamedTuple):
    """One call of an entry point. The inputs have the source's names, types and true shapes."""

    entry: str
    inputs: Arrays


# A loaded bundle that keeps its state. It takes an entry point's name and inputs, and returns the outputs.
Session = Callable[[str, Arrays], dict[str, Array]]


@dataclass(frozen=True)
class CallResult:
    outputs: dict[str, Array]  # Empty after a failure.
    measured: dict[str, int] = field(default_factory=dict)  # The data-dependent sizes.
    failure: Diagnostic | None = None  # A size was over its bound, or broke a constraint.


@dataclass(frozen=True)
class Bundle:
    manifest: Manifest
    engine: Engine
    poison: Callable[[DType], Scalar]  # The value that fills an output when a run's results are invalid.

    @property
    def nbytes(self) -> int:
        return sum(file.bytes for file in self.manifest.files)

    def run(self, inputs: Arrays) -> dict[str, Array]:
        return self.run_all([inputs])[0]

    def run_all(self, samples: Sequence[Arrays], entry: str = MAIN) -> list[dict[str, Array]]:
        """Runs a user's arrays in order, from the initial state on. Raises ConversionError if they don't fit."""
        calls = [self._users_call(entry, sample) for sample in samples]
        return list(map(self._users_outputs, calls, self.run_padded(list(map(self.padded, calls)))[0]))

    def _users_call(self, entry: str, inputs: Arrays) -> EntryCall:
        return EntryCall(entry, self.fitted(with_seed(inputs, self.manifest.seed), entry))

    def _users_outputs(self, call: EntryCall, outputs: Arrays) -> dict[str, Array]:
        self._require_no_overflow(outputs)
        if (result := self._result(call, outputs)).failure:
            raise ConversionError(result.failure)
        return result.outputs

    def entry_named(self, name: str | None) -> str:
        """Returns the entry point that a user asks for. Only a bundle with several needs a name."""
        entries = self.manifest.entries
        if name in entries or (name is None and len(entries) == 1):
            return name or next(iter(entries))
        message = f'The bundle has no entry point "{name}".' if name else f"The bundle has {len(entries)} entry points."
        hint = suggestion(name, entries) if name else f"Name one (--entry, or `entry`): {', '.join(entries)}."
        raise ConversionError(error(Code.INVALID_OPTION, message, hint))

    def inputs_of(self, entry: str) -> list[TensorInfo]:
        """Returns the inputs of one entry point, by the source's names and at their own shapes."""
        if len(self.manifest.entries) == 1:
            return self.manifest.inputs
        point, infos = self.manifest.entries[entry], {info.name: info for info in self.manifest.inputs}
        own = point.inputs.items()
        return [infos[name].model_copy(update={"name": point.source_name(name), "shape": x}) for name, x in own]

    def run_calls(self, calls: Sequence[EntryCall], for_verdict: bool = False) -> tuple[list[CallResult], Run]:
        """Makes the calls in order. Also returns the run itself, for what the engine measured."""
        results, run = self.run_padded(list(map(self.padded, calls)), for_verdict)
        return list(map(self._result, calls, results)), run

    def run_padded(self, samples: Sequence[Arrays], for_verdict: bool = False) -> tuple[list[dict[str, Array]], Run]:
        """Takes and returns every tensor that the manifest lists, at the shape that it lists."""
        run_engine = self.engine.run_for_verdict if for_verdict else self.engine.run
        run = run_engine(list(map(self.arguments, samples)), list(map(artifact_type, self.manifest.outputs)))
        return list(map(self._by_name, run.outputs)), run

    @contextmanager
    def session(self, checks_calls: bool = False) -> Iterator[Session]:
        """Keeps the artifact loaded, for calls that depend on earlier ones. `checks_calls` does as `run_all` does."""
        with self.engine.session(list(map(artifact_type, self.manifest.outputs))) as run_engine:

            def call(entry: str, inputs: Arrays) -> dict[str, Array]:
                made = self._users_call(entry, inputs) if checks_calls else EntryCall(entry, inputs)
                outputs = self._by_name(run_engine(self.arguments(self.padded(made))))
                return self._users_outputs(made, outputs) if checks_calls else self._result(made, outputs).outputs

            yield call

    def padded(self, call: EntryCall) -> Arrays:
        """Completes a call's inputs to all that the manifest lists: padding, sizes, and the selector of the entry."""
        manifest = self.manifest
        if manifest.padding:
            return padded_inputs(call.inputs, manifest.inputs, manifest.padding)
        if len(manifest.entries) == 1:
            return call.inputs
        *infos, selector = manifest.inputs
        number = np.array(manifest.entries[call.entry].number, selector.dtype)
        return self.filled(call.entry, call.inputs, infos, are_inputs=True) | {selector.name: number}

    def filled(
        self, entry: str, arrays: Arrays, infos: Sequence[TensorInfo], are_inputs: bool = False
    ) -> dict[str, Array]:
        """Puts an entry point's inputs or outputs at the start of the bundle's tensors, and zeros everywhere else."""
        point, whole = self.manifest.entries[entry], {info.name: np.zeros(info.shape, info.dtype) for info in infos}
        for name in point.inputs if are_inputs else point.outputs:
            own = np.asarray(arrays[point.source_name(name)])
            whole[name] = whole[name].astype(whole[name].dtype if are_inputs else own.dtype, copy=False)
            whole[name].flat[: own.size] = own
        return whole

    def arguments(self, padded: Arrays) -> Tensors:
        return [to_artifact(info, padded[info.name]) for info in self.manifest.inputs]

    def _by_name(self, outputs: Tensors) -> dict[str, Array]:
        return {info.name: from_artifact(info, x) for info, x in zip(self.manifest.outputs, outputs, strict=True)}

    def _result(self, call: EntryCall, outputs: Arrays) -> CallResult:
        manifest = self.manifest
        if (padding := manifest.padding) is None:
            entry = manifest.entries[call.entry]
            shorter = {name: start_of(outputs[name], shape) for name, shape in entry.output_shapes.items()}
            return CallResult({entry.source_name(name): shorter.get(name, outputs[name]) for name in entry.outputs})
        measured = by_name(padding.measured, outputs[padding.checks])
        if failure := failed_check(padding, outputs[padding.checks]):
            return CallResult({}, measured, failure)
        own = true_outputs(outputs, manifest.outputs, padding)
        if name := next((name for name, x in own.items() if np.count_nonzero(x) < np.count_nonzero(outputs[name])), ""):
            raise EngineError(f'output "{name}" is not zero in its padding')
        return CallResult(own, measured)

    def _require_no_overflow(self, outputs: Arrays) -> None:
        def is_poison(info: TensorInfo) -> bool:
            poison = np.full(info.shape, self.poison(_value_type(info)), _value_type(info))
            got, want = outputs[info.name], from_artifact(info, poison)
            if is_float(want.dtype):  # Qualcomm's emulation widens float16 with an error in the last place.
                return np.allclose(got, want, rtol=1e-6, atol=0, equal_nan=True)
            return np.array_equal(got, want)

        if (guarded := self.manifest.overflow_guards) and all(map(is_poison, self.manifest.outputs)):
            nodes = first_few([f'"{node}"' for node in guarded])
            message = f"On these inputs, the 64-bit integers of {nodes} may need more than the artifact's 32 bits."
            raise ConversionError(error(Code.UNREPRESENTABLE_VALUE, message, "Use a target that keeps 64-bit types."))

    def fitted(self, inputs: Arrays, entry: str = MAIN) -> dict[str, Array]:
        """Casts a user's arrays to the source's types. Raises ConversionError if they don't fit."""
        infos, padding = self.inputs_of(entry), self.manifest.padding
        in_bfloat16 = {info.name for info in infos if info.dtype == BF16.name}
        types = {
            info.name: Wanted(
                F32 if info.name in in_bfloat16 else np.dtype(info.dtype),
                info.symbolic_shape or info.padded_shape or info.shape,
            )
            for info in infos
            if not (padding and info.name == padding.sizes)
        }
        return matched_to(types, inputs, in_bfloat16)
