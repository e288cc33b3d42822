"""Imports the random operators. The artifact's input `seed` replaces their attribute `seed`."""

from collections.abc import Sequence

from converters.formats.onnx.tensors import dtype_of
from converters.importers.builders.noise import noise
from converters.importers.onnx.registry import onnx_op
from converters.ir import Value
from converters.ir.types import F32

_FLOAT = 1  # TensorProto.FLOAT


@onnx_op("RandomNormal")
def normal(*, shape: Sequence[int], dtype: int = _FLOAT, mean: float = 0, scale: float = 1, seed: float = 0) -> Value:
    return (noise(tuple(shape), is_normal=True) * scale + mean).astype(dtype_of(dtype))


@onnx_op("RandomUniform")
def uniform(*, shape: Sequence[int], dtype: int = _FLOAT, low: float = 0, high: float = 1, seed: float = 0) -> Value:
    return (noise(tuple(shape), is_normal=False) * (high - low) + low).astype(dtype_of(dtype))


@onnx_op("RandomNormalLike")
def normal_like(x: Value, *, dtype: int = 0, mean: float = 0, scale: float = 1, seed: float = 0) -> Value:
    return (noise(x.shape, is_normal=True) * scale + mean).astype(dtype_of(dtype) if dtype else x.dtype)


@onnx_op("RandomUniformLike")
def uniform_like(x: Value, *, dtype: int = 0, low: float = 0, high: float = 1, seed: float = 0) -> Value:
    return (noise(x.shape, is_normal=False) * (high - low) + low).astype(dtype_of(dtype) if dtype else x.dtype)


@onnx_op("Bernoulli")
def bernoulli(chance: Value, *, dtype: int = 0, seed: float = 0) -> Value:
    return (noise(chance.shape, is_normal=False) < chance.astype(F32)).astype(
        dtype_of(dtype) if dtype else chance.dtype
    )
