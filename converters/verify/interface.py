"""A model's inputs and outputs, as the report describes them."""

from collections.abc import Mapping, Sequence

from converters.importers.source import Source
from converters.ir import Graph, Value
from converters.ir.symbols import Size, example_of, is_symbolic
from converters.ir.types import BF16
from converters.report import TensorInfo


def _described(name: str, value: Value, source: Source) -> TensorInfo:
    dtype = BF16 if name in source.bfloat16_edges else value.dtype
    info = TensorInfo(name=name, shape=list(map(example_of, value.shape)), dtype=dtype.name)
    if is_symbolic(value.shape):
        info.symbolic_shape = [str(size) if isinstance(size, Size) else size for size in value.shape]
    return info


def describe_interface(imported: Graph, source: Source) -> tuple[list[TensorInfo], list[TensorInfo]]:
    """The inputs and the outputs. A graph with refused nodes may have further outputs, which are not the model's."""
    wanted = set(source.outputs)
    inputs = [_described(name, value, source) for name, value in imported.inputs.items()]
    outputs = [_described(name, value, source) for name, value in imported.outputs.items() if name in wanted]
    return inputs, outputs


def with_shapes_of(infos: Sequence[TensorInfo], values: Mapping[str, Value]) -> list[TensorInfo]:
    """For one run of an artifact with open dimensions."""
    return [x.model_copy(update={"shape": list(values[x.name].shape), "symbolic_shape": None}) for x in infos]
