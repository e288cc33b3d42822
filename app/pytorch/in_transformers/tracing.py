"""Traces graphs into ONNX files, which share one file of weights.

PyTorch's TorchScript exporter does this several times faster than the one that is built on torch.export. It records
only the branches that the example takes, so every export is checked at other lengths.
"""

import io
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

import onnx
import torch
from transformers import masking_utils

from .graphs import Graph

WEIGHTS = "weights.onnx_data"
_OPSET = 18
_ALIGNMENT = 4096  # Runtimes map tensors that start on a page.
_LARGEST_INLINE_BYTES = 1024


def _by_broadcasting(mask: Callable[..., torch.Tensor], bh_indices: bool = True) -> Callable[..., torch.Tensor]:
    def whole(batch: Any, heads: Any, queries: Any, keys: Any) -> torch.Tensor:
        allowed = mask(batch[:, None, None, None], heads[:, None, None], queries[:, None], keys)
        return allowed.expand(batch.shape[0], heads.shape[0], queries.shape[0], keys.shape[0])

    return whole


def _copy(graph: Any, destination: Any, source: Any, non_blocking: Any = None) -> Any:
    return graph.op("Expand", graph.op("CastLike", source, destination), graph.op("Shape", destination))


def make_traceable(model: Any) -> None:
    torch.onnx.register_custom_op_symbolic("aten::copy", _copy, _OPSET)  # Recurrent layers update their state by it.
    masking_utils._vmap_for_bhqkv = _by_broadcasting  # transformers 4 builds masks with vmap, which can't be traced.
    if any(name.endswith(".experts") for name, _ in model.named_modules()):
        if not hasattr(model, "set_experts_implementation"):
            raise NotImplementedError("a mixture of experts needs transformers 5")
        model.set_experts_implementation("batched_mm")  # The default loops over the experts that the example chose.


class _Traced(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, graph: Graph) -> None:
        super().__init__()
        self.model, self._graph = model, graph

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self._graph.function(dict(zip(self._graph.example, inputs, strict=True))).values())


class _WeightFile:
    """Stores each tensor once, straight from PyTorch's memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._offsets = file, dict[tuple[int, int], int]()

    def initializer(self, name: str, tensor: torch.Tensor) -> onnx.TensorProto:
        array = tensor.detach().contiguous().numpy()
        if array.nbytes <= _LARGEST_INLINE_BYTES:
            return onnx.numpy_helper.from_array(array, name)
        if (key := (tensor.data_ptr(), array.nbytes)) not in self._offsets:
            self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
            self._offsets[key] = self._file.tell()
            self._file.write(array.data)
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        proto = onnx.TensorProto(name=name, dims=array.shape, data_type=kind, data_location=onnx.TensorProto.EXTERNAL)
        for field, value in {"location": WEIGHTS, "offset": self._offsets[key], "length": array.nbytes}.items():
            proto.external_data.add(key=field, value=str(value))
        return proto


def _traced(model: Any, graph: Graph, weights: _WeightFile) -> onnx.ModelProto:
    module, written = _Traced(model, graph).eval(), io.BytesIO()
    torch.onnx.export(
        module,
        tuple(graph.example.values()),
        written,
        input_names=list(graph.example),
        output_names=list(graph.outputs),
        dynamic_axes=graph.open_axes,
        opset_version=_OPSET,
        dynamo=False,
        export_params=False,  # The weights become inputs, and are not copied.
        do_constant_folding=False,
    )
    proto, state = onnx.load_from_string(written.getvalue()), module.state_dict()
    for order in (x.ints for node in proto.graph.node for x in node.attribute if x.name == "perm"):
        order[:] = [axis % len(order) for axis in order]  # The exporter leaves negative axes, which ONNX forbids here.
    for one in [x for x in proto.graph.input if x.name not in graph.example]:
        proto.graph.initializer.append(weights.initializer(one.name, state[one.name]))
        proto.graph.input.remove(one)
    return proto


def save_graphs(model: Any, graphs: Iterable[Graph], out: Path) -> set[str]:
    """Returns the names of the model's weights that the graphs read."""
    read = set[str]()
    with (out / WEIGHTS).open("wb") as file:
        weights = _WeightFile(file)
        for graph in graphs:
            onnx.save(proto := _traced(model, graph, weights), out / graph.file)
            read |= {x.name.removeprefix("model.") for x in proto.graph.initializer}
    return read
