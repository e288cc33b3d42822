"""Describes a module's entry points and their tensors in the manifest."""

from collections.abc import Container, Mapping, Sequence

from converters.ir import Module, TensorType, Value
from converters.ir.module import SELECTOR, own_outputs
from converters.ir.symbols import Size, example_of, is_symbolic
from converters.ir.types import BF16, U8
from converters.manifest import EntryPoint, Manifest, TensorInfo


def describe_tensor(name: str, type: TensorType) -> TensorInfo:
    info = TensorInfo(name=name, shape=list(map(example_of, type.shape)), dtype=type.dtype.name)
    if is_symbolic(type.shape):
        info.symbolic_shape = [str(size) if isinstance(size, Size) else size for size in type.shape]
    return info


def describe_tensors(values: Mapping[str, Value], bfloat16: Container[str] = ()) -> list[TensorInfo]:
    """Describes tensors for the manifest. Those named in `bfloat16` have that type in the source, though not here."""
    return [
        describe_tensor(name, TensorType(BF16 if name in bfloat16 else x.dtype, x.shape)) for name, x in values.items()
    ]


def describe_padded(
    known: Sequence[TensorInfo], before: Mapping[str, Value], after: Mapping[str, Value]
) -> list[TensorInfo]:
    """Describes one side of a padded graph. The tensors that are `known` keep their source's types."""
    dtypes, infos = {info.name: info.dtype for info in known}, describe_tensors(after)
    for info in infos:
        info.dtype = dtypes.get(info.name, info.dtype)
        if info.name in before and is_symbolic(shape := before[info.name].shape):
            info.padded_shape = [size.label if isinstance(size, Size) else size for size in shape]
    return infos


def describe_entries(module: Module, manifest: Manifest) -> None:
    """Lists the entry points and the state of a legal module, whose tensors the manifest already has."""
    entries = {name: graph for name, graph in module.entries.items() if name not in module.tiers}
    for name, graph in entries.items():
        inputs = {key: list(map(example_of, x.shape)) for key, x in graph.inputs.items() if key not in module.state}
        outputs = [key for key in own_outputs(graph) if key not in module.state]
        shapes = {key: graph.outputs[key].shape for key in outputs if len(entries) > 1}
        shorter = {key: list(map(example_of, x)) for key, x in shapes.items() if x != module.output_types[key].shape}
        renamed = {key: module.source_names[key] for key in (*inputs, *outputs) if key in module.source_names}
        manifest.entries[name] = EntryPoint(
            number=module.numbers[name], inputs=inputs, outputs=outputs, output_shapes=shorter, source_names=renamed
        )
    manifest.state = [describe_tensor(name, type) for name, type in module.state_types.items()]
    if len(entries) > 1:
        manifest.inputs.append(TensorInfo(name=SELECTOR, shape=[], dtype=U8.name, artifact_dtype=U8.name))
