"""A bundle: an artifact's files, its engine, and how the source's inputs and outputs map to its own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from converters.diagnostics import Code, ConversionError, error, first_few
from converters.engines.engine import Engine, Run, Tensors
from converters.engines.inputs import Wanted, matched_to
from converters.engines.padding import padded_inputs, true_outputs
from converters.ir import Array, DType, TensorType, constant, ops
from converters.ir.types import BF16, F32, Scalar, converted, is_float
from converters.report import Padding, TensorInfo


def artifact_type(info: TensorInfo) -> TensorType:
    return TensorType(np.dtype(info.artifact_dtype), tuple(info.shape))


def _value_type(info: TensorInfo) -> np.dtype[Any]:
    """A target without unsigned types holds their bits in a signed one."""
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


def with_seed(inputs: Mapping[str, Array], name: str | None) -> Mapping[str, Array]:
    """It may be left out, or given as one number."""
    return {**inputs, name: np.reshape(inputs.get(name, 0), -1)} if name else inputs


@dataclass(frozen=True)
class OverflowGuard:
    """The nodes that an artifact tests for overflow, and what it fills its outputs with when one overflows."""

    nodes: Sequence[str]
    poison: Callable[[DType], Scalar]

    def require_no_overflow(self, infos: Sequence[TensorInfo], outputs: Mapping[str, Array]) -> None:
        def is_poison(info: TensorInfo) -> bool:
            poison = np.full(info.shape, self.poison(_value_type(info)), _value_type(info))
            got, want = outputs[info.name], from_artifact(info, poison)
            if is_float(want.dtype):  # Qualcomm's emulation widens float16 with an error in the last place.
                return np.allclose(got, want, rtol=1e-6, atol=0, equal_nan=True)
            return np.array_equal(got, want)

        if self.nodes and all(map(is_poison, infos)):
            nodes = first_few([f'"{node}"' for node in self.nodes])
            message = f"On these inputs, the 64-bit integers of {nodes} may need more than the artifact's 32 bits."
            raise ConversionError(error(Code.UNREPRESENTABLE_VALUE, message, "Use a target that keeps 64-bit types."))


@dataclass(frozen=True)
class Bundle:
    engine: Engine
    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]
    nbytes: int  # Of all its files.
    padding: Padding | None = None
    seed: str | None = None  # The name of that input.
    guard: OverflowGuard | None = None

    def run_as_the_source(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """On a user's arrays, with no padding on either side. Raises ConversionError if they don't fit."""
        fitted = self.fitted(with_seed(inputs, self.seed))
        outputs, _ = self.run(padded_inputs(fitted, self.inputs, self.padding) if self.padding else fitted)
        if self.guard:
            self.guard.require_no_overflow(self.outputs, outputs)
        return true_outputs(outputs, self.outputs, self.padding) if self.padding else outputs

    def run(self, inputs: Mapping[str, Array]) -> tuple[dict[str, Array], Run]:
        (outputs,), run = self.run_all([inputs])
        return outputs, run

    def run_all(
        self, samples: Sequence[Mapping[str, Array]], for_verdict: bool = False
    ) -> tuple[list[dict[str, Array]], Run]:
        """Takes and gives the source's names and types. Also gives the run itself, for what the engine measured."""
        arguments = [[to_artifact(info, sample[info.name]) for info in self.inputs] for sample in samples]
        run = (self.engine.run_for_verdict if for_verdict else self.engine.run)(
            arguments, [artifact_type(info) for info in self.outputs]
        )
        return [self._by_name(outputs) for outputs in run.outputs], run

    @contextmanager
    def session(self) -> Iterator[Callable[[Mapping[str, Array]], dict[str, Array]]]:
        """For calls that depend on each other."""
        with self.engine.session([artifact_type(info) for info in self.outputs]) as call:
            yield lambda sample: self._by_name(call([to_artifact(info, sample[info.name]) for info in self.inputs]))

    def _by_name(self, outputs: Tensors) -> dict[str, Array]:
        return {info.name: from_artifact(info, x) for info, x in zip(self.outputs, outputs, strict=True)}

    def fitted(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """A user's arrays, in the source's types. Raises ConversionError if they don't fit."""
        in_bfloat16 = {info.name for info in self.inputs if info.dtype == BF16.name}
        types = {
            info.name: Wanted(
                F32 if info.name in in_bfloat16 else np.dtype(info.dtype),
                info.symbolic_shape or info.padded_shape or info.shape,
            )
            for info in self.inputs
            if not (self.padding and info.name == self.padding.sizes)
        }
        return matched_to(types, inputs, in_bfloat16)
