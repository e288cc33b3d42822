"""Derives models from a loaded one.

Each edit works on the main subgraph, shares the weights, and keeps the original.
"""

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from converters.formats.tflite.loading import (
    OMITTED,
    Model,
    Operator,
    Subgraph,
    Tensor,
    numbers_of,
    operator_name,
    text_of,
)
from converters.formats.tflite.tensors import blocks_of, has_data
from converters.ir import Array

_MEDIAPIPES = "Convolution2DTransposeBias"


def changed(original: Any, **fields: Any) -> Any:
    vars(result := copy(original)).update(fields)
    return result


def _with_shape(tensor: Tensor, signature: Sequence[int]) -> Tensor:
    """Returns the tensor with another shape. An open dimension is -1 in `signature`."""
    shape = [abs(size) for size in signature]
    return changed(tensor, shape=shape, shapeSignature=list(signature) if -1 in signature else None)


def _with_main(model: Model, main: Subgraph) -> Model:
    """Replaces the main subgraph. Metadata and signatures refer to tensors by index, and so are dropped."""
    subgraphs = [main, *model.subgraphs[1:]]
    return changed(model, subgraphs=subgraphs, signatureDefs=[], metadata=None, metadataBuffer=None)


def next_state_name(variable: str) -> str:
    return f"{variable}/next"


def variables_of(subgraph: Subgraph, operator: Operator) -> list[int]:
    """Returns the variable tensors that hold the operator's state."""
    return [x for x in operator.inputs if x != OMITTED and subgraph.tensors[x].isVariable]


def entered_at(model: Model, signature: Any) -> Model:
    """Makes the signature's subgraph the main one, and gives each of its tensors a distinct name.

    Inputs and outputs get the signature's names.
    """
    main = model.subgraphs[signature.subgraphIndex if signature else 0]
    entries = (*signature.outputs, *signature.inputs) if signature else ()
    wanted = {entry.tensorIndex: entry.name for entry in entries if entry.name}
    tensors, taken = list(main.tensors), set[str]()
    for index in dict.fromkeys([*main.inputs, *main.outputs, *range(len(tensors))]):
        name = text_of(wanted.get(index, tensors[index].name)) or f"tensor_{index}"
        while name in taken or (tensors[index].isVariable and next_state_name(name) in taken):
            name += f"_{index}"
        taken.update([name, next_state_name(name)] if tensors[index].isVariable else [name])
        tensors[index] = changed(tensors[index], name=name.encode())
    return _with_main(model, changed(main, tensors=tensors))


def cut_model(model: Model, inputs: Mapping[int, Sequence[int] | None], outputs: Sequence[int]) -> Model:
    """Keeps what the outputs need. An input may come with its shape, and a variable stands for its next value."""
    main, needed, kept = model.subgraphs[0], set(outputs), []
    for operator in reversed(main.operators):
        if any(x in needed and x not in inputs for x in (*operator.outputs, *variables_of(main, operator))):
            kept.append(operator)
            needed.update(operator.inputs)
    tensors, operators = list(main.tensors), []
    for operator in reversed(kept):
        own = list(operator.outputs)
        # The operator stays for another of its results.
        for place in (place for place, x in enumerate(own) if x in inputs):
            tensors.append(changed(tensors[own[place]], name=tensors[own[place]].name + b"/unused"))
            own[place] = len(tensors) - 1
        operators.append(changed(operator, outputs=own))
    for index, shape in inputs.items():
        tensors[index] = changed(tensors[index], buffer=0)
        if shape is not None:
            tensors[index] = _with_shape(tensors[index], shape)
    fed = [x for x in dict.fromkeys([*inputs, *main.inputs]) if x in needed and not tensors[x].isVariable]
    given = [x for x in outputs if not tensors[x].isVariable]
    return _with_main(model, changed(main, tensors=tensors, operators=operators, inputs=fed, outputs=given))


def unchain(model: Model, shapes: Mapping[int, Sequence[int]], new_names: Mapping[int, str]) -> Model:
    """Makes each of these tensors an input. Its producer writes an output with the new name instead."""
    main = model.subgraphs[0]
    tensors, computed = list(main.tensors), {}
    for index, shape in shapes.items():
        computed[index] = len(tensors)
        tensors.append(changed(tensors[index], name=new_names[index].encode()))
        tensors[index] = _with_shape(tensors[index], shape)
    operators = [changed(one, outputs=[computed.get(x, x) for x in one.outputs]) for one in main.operators]
    outputs = [*computed.values(), *(x for x in main.outputs if x not in computed)]
    edited = changed(main, tensors=tensors, operators=operators, inputs=[*main.inputs, *shapes], outputs=outputs)
    return _with_main(model, edited)


def fix_inputs(model: Model, values: Mapping[int, Array]) -> Model:
    main, buffers = model.subgraphs[0], list(model.buffers or [schema.BufferT()])
    tensors = list(main.tensors)
    for index, array in values.items():
        buffers.append(changed(schema.BufferT(), data=np.frombuffer(array.tobytes(), np.uint8)))
        tensors[index] = changed(tensors[index], buffer=len(buffers) - 1, shape=list(array.shape), shapeSignature=None)
    edited = changed(main, tensors=tensors, inputs=[x for x in main.inputs if x not in values])
    return _with_main(changed(model, buffers=buffers), edited)


def through_float(model: Model, is_chosen: Callable[[Subgraph, Operator], bool]) -> Model:
    """Makes each chosen operator, in every subgraph, compute in float between DEQUANTIZE and QUANTIZE."""
    builtins = schema.BuiltinOperator.DEQUANTIZE, schema.BuiltinOperator.QUANTIZE
    codes = [changed(schema.OperatorCodeT(), builtinCode=x, deprecatedBuiltinCode=x, version=2) for x in builtins]
    dequantize, quantize = (
        changed(schema.OperatorT(), opcodeIndex=len(model.operatorCodes) + n, intermediates=[]) for n in (0, 1)
    )

    def edited(subgraph: Subgraph) -> Subgraph:
        tensors, operators = list(subgraph.tensors), []

        def real(index: int) -> int:
            tensors.append(changed(schema.TensorT(), name=b"", shape=tensors[index].shape))
            return len(tensors) - 1

        for operator in subgraph.operators:
            if not is_chosen(subgraph, operator):
                operators.append(operator)
                continue
            inner = changed(operator, inputs=[*map(real, operator.inputs)], outputs=[*map(real, operator.outputs)])
            operators.extend(
                changed(dequantize, inputs=[a], outputs=[b]) for a, b in zip(operator.inputs, inner.inputs, strict=True)
            )
            operators += [inner, changed(quantize, inputs=inner.outputs, outputs=operator.outputs)]
        return changed(subgraph, tensors=tensors, operators=operators)

    return changed(model, operatorCodes=[*model.operatorCodes, *codes], subgraphs=[*map(edited, model.subgraphs)])


def with_builtin_transposed_convolutions(model: Model) -> Model:
    """Replaces MediaPipe's Convolution2DTransposeBias by TRANSPOSE_CONV, which has since gained a bias.

    Its options are a C struct: the padding (1 for SAME, 2 for VALID), and the strides of the width and the height.
    """
    builtin, buffers = schema.BuiltinOperator.TRANSPOSE_CONV, list(model.buffers)
    code = changed(schema.OperatorCodeT(), builtinCode=builtin, deprecatedBuiltinCode=builtin, version=3)

    def replaced(operator: Operator, tensors: list[Tensor]) -> Operator:
        given = bytes(numbers_of(operator.customOptions)) if operator_name(model, operator) == _MEDIAPIPES else b""
        if len(given) < 12 or (len(operator.inputs), len(operator.outputs)) != (3, 1):
            return operator
        (padding, width, height), result = struct.unpack_from("<3i", given), tensors[operator.outputs[0]]
        if padding not in (1, 2) or min(result.shapeSignature or result.shape or [0]) <= 0:
            return operator
        buffers.append(changed(schema.BufferT(), data=np.array(result.shape, "<i4").view(np.uint8)))
        stated = {
            "name": b"",
            "type": schema.TensorType.INT32,
            "shape": [len(result.shape)],
            "buffer": len(buffers) - 1,
        }
        tensors.append(changed(schema.TensorT(), **stated))
        (x, weights, bias), options = operator.inputs, schema.TransposeConvOptionsT()
        return changed(
            operator,
            opcodeIndex=len(model.operatorCodes),
            inputs=[len(tensors) - 1, weights, x, bias],
            customOptions=None,
            builtinOptionsType=schema.BuiltinOptions.TransposeConvOptions,
            builtinOptions=changed(options, padding=padding - 1, strideW=width, strideH=height),
        )

    def edited(subgraph: Subgraph) -> Subgraph:
        tensors = list(subgraph.tensors)
        return changed(subgraph, operators=[replaced(one, tensors) for one in subgraph.operators], tensors=tensors)

    if not any(text_of(one.customCode) == _MEDIAPIPES for one in model.operatorCodes):
        return model
    return changed(
        model, subgraphs=[*map(edited, model.subgraphs)], operatorCodes=[*model.operatorCodes, code], buffers=buffers
    )


def _without_idle_tensors(subgraph: Subgraph) -> Subgraph:
    used = [x for one in subgraph.operators for x in (*one.inputs, *one.outputs, *one.intermediates)]
    all_blocks = (blocks_of(subgraph.tensors[x]) for x in used if x != OMITTED)
    used += [blocks.scales for blocks in all_blocks if blocks and 0 <= blocks.scales < len(subgraph.tensors)]
    kept = sorted({*subgraph.inputs, *subgraph.outputs, *used} - {OMITTED})
    numbers = {old: new for new, old in enumerate(kept)} | {OMITTED: OMITTED}

    def renumbered(holder: Any, *fields: str) -> Any:
        return changed(holder, **{field: [numbers[x] for x in getattr(holder, field)] for field in fields})

    def with_its_scales(tensor: Tensor) -> Tensor:
        if (blocks := blocks_of(tensor)) is None:
            return tensor
        details = changed(blocks, scales=numbers.get(blocks.scales, OMITTED))
        return changed(tensor, quantization=changed(tensor.quantization, details=details))

    operators = [renumbered(one, "inputs", "outputs", "intermediates") for one in subgraph.operators]
    tensors = [with_its_scales(subgraph.tensors[index]) for index in kept]
    return changed(renumbered(subgraph, "inputs", "outputs"), tensors=tensors, operators=operators)


def called_subgraphs(operator: Operator) -> Iterable[int]:
    options = operator.builtinOptions or operator.builtinOptions2
    return [x for name, x in (vars(options) if options else {}).items() if name.endswith("SubgraphIndex")]


def pruned(model: Model) -> Model:
    """Drops the tensors, weights and subgraphs that a cut has left unused."""
    subgraphs = [_without_idle_tensors(model.subgraphs[0])]
    if any(map(called_subgraphs, subgraphs[0].operators)):
        subgraphs += model.subgraphs[1:]
    used = {tensor.buffer for one in subgraphs for tensor in one.tensors if has_data(model, tensor)}
    buffers = [buffer if number in used else schema.BufferT() for number, buffer in enumerate(model.buffers)]
    return changed(model, subgraphs=subgraphs, buffers=buffers)


def serialized(model: Model) -> bytes | None:
    """Returns the model's bytes, or None if it is too large for a flatbuffer."""
    builder = flatbuffers.Builder()
    try:
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    except flatbuffers.builder.BuilderSizeError:
        return None
    return bytes(builder.Output())
