"""Builds TFLite files, and runs them on LiteRT's reference kernels, with nothing of the converter in between."""

from dataclasses import dataclass

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from flatbuffers import flexbuffers

SAME, VALID = 0, 1
RELU, RELU_N1_TO_1, RELU6, TANH = 1, 2, 3, 4

# Where the name of an operator's options is not its own.
_OPTIONS = {
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"), "Pool2D"),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "REDUCE_ANY", "REDUCE_ALL"), "Reducer"),
    "CONV_3D_TRANSPOSE": "Conv3D",
    "L2_NORMALIZATION": "L2Norm",
    "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNN",
}
_OPTION_CLASSES = {name.lower(): name for name in dir(schema) if name.endswith("Options")}


def made(kind, **fields):
    vars(one := kind()).update(fields)
    return one


@dataclass(frozen=True)
class Kind:
    """An element type, with its scale and zero point if it is quantized."""

    dtype: str = "float32"
    scale: object = None
    zero: int = 0
    axis: int = 0


@dataclass(frozen=True)
class Tensor:
    index: int
    kind: Kind


FLOAT = Kind()


def random_array(shape, dtype, random):
    if np.dtype(dtype).kind == "f":
        return random.standard_normal(shape).astype(dtype)
    if dtype == "bool":
        return random.random(shape) < 0.5
    limits = np.iinfo(dtype)
    low, high = (limits.min, limits.max) if limits.bits <= 16 else (-50, 50)
    return np.asarray(random.integers(low, high, shape, endpoint=True), dtype)


class Subgraph:
    def __init__(self, model):
        self.model, self.feeds = model, {}
        self.graph = made(schema.SubGraphT, tensors=[], inputs=[], outputs=[], operators=[])
        self.index = len(model.subgraphs)
        model.subgraphs.append(self.graph)

    def tensor(self, kind, shape=(), name=None, **fields):
        grid = None
        if kind.scale is not None:
            scales = np.atleast_1d(kind.scale).tolist()
            zeros = [kind.zero] * len(scales)
            grid = made(schema.QuantizationParametersT, scale=scales, zeroPoint=zeros, quantizedDimension=kind.axis)
        index, type = len(self.graph.tensors), getattr(schema.TensorType, kind.dtype.upper())
        name = f"t{index}" if name is None else name
        self.graph.tensors.append(
            made(schema.TensorT, name=name, shape=list(shape), type=type, quantization=grid, **fields)
        )
        return Tensor(index, kind)

    def input(self, name, shape, kind=FLOAT, data=None, **fields):
        x = self.tensor(kind, shape, name, **fields)
        self.graph.inputs.append(x.index)
        self.feeds[x.index] = (
            random_array(shape, kind.dtype, self.random) if data is None else np.array(data, kind.dtype)
        )
        return x

    def state(self, name, shape, kind=FLOAT):
        x = self.tensor(kind, shape, name, isVariable=True)
        self.feeds[x.index] = random_array(shape, kind.dtype, self.random)
        return x

    def constant(self, data, kind=None, shape=None, **fields):
        """Adds a constant. A list of whole numbers becomes int32."""
        array = np.asarray(data)
        if not isinstance(data, np.ndarray):
            array = array.astype("int32" if array.dtype.kind == "i" else "float32")
        self.model.buffers.append(made(schema.BufferT, data=np.frombuffer(array.tobytes(), np.uint8)))
        shape = array.shape if shape is None else shape
        return self.tensor(kind or Kind(array.dtype.name), shape, buffer=len(self.model.buffers) - 1, **fields)

    def weights(self, *shape, kind=FLOAT, factor=0.5):
        array = random_array(shape, kind.dtype, self.random)
        if kind.dtype == "int8":
            array = np.maximum(array, -127)
        return self.constant(array * np.float32(factor) if kind == FLOAT else array, kind)

    def op(self, op, *operands, out=None, name=None, intermediates=(), custom=False, **options):
        """Adds an operator. `out` is its result's kind, or a list of kinds, and by default the first operand's."""
        operands = [x if x is None or isinstance(x, Tensor) else self.constant(x) for x in operands]
        kinds = out if isinstance(out, list) else [out or operands[0].kind]
        results = [self.tensor(kind, name=name) for kind in kinds]
        number = getattr(schema.BuiltinOperator, "CUSTOM" if custom else op)
        code = made(schema.OperatorCodeT, builtinCode=number, deprecatedBuiltinCode=min(number, 127))
        code.customCode, code.version = op if custom else None, 2 if op == "BROADCAST_TO" else 1
        self.model.operatorCodes.append(code)
        operator = made(schema.OperatorT, opcodeIndex=len(self.model.operatorCodes) - 1)
        operator.inputs, operator.outputs = [x.index if x else -1 for x in operands], [x.index for x in results]
        operator.intermediates = [self.tensor(kind, [0]).index for kind in intermediates]
        if custom and options:
            operator.customOptions = list(flexbuffers.Dumps(options))
        if class_name := _OPTION_CLASSES.get(f"{_OPTIONS.get(op, op).replace('_', '')}Options".lower()):
            given = getattr(schema, f"{class_name}T")()
            assert vars(given).keys() >= options.keys()
            vars(given).update(options)
            suffix = "" if hasattr(schema.BuiltinOptions, class_name) else "2"
            setattr(operator, f"builtinOptions{suffix}", given)
            union = getattr(schema, f"BuiltinOptions{suffix}")
            setattr(operator, f"builtinOptions{suffix}Type", getattr(union, class_name))
        self.graph.operators.append(operator)
        return results if isinstance(out, list) else results[0]

    def returns(self, *outputs):
        self.graph.outputs = [x.index for x in outputs]
        return self.index


class Tflite(Subgraph):
    """The main subgraph, and the file."""

    kernels = OpResolverType.BUILTIN_REF

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        super().__init__(made(schema.ModelT, version=3, subgraphs=[], operatorCodes=[], buffers=[schema.BufferT()]))

    def subgraph(self):
        other = Subgraph(self.model)
        other.random = self.random
        return other

    def signature(self, key, subgraph, inputs, outputs):
        sides = [
            [made(schema.TensorMapT, name=k, tensorIndex=x.index) for k, x in one.items()] for one in (inputs, outputs)
        ]
        entry = made(
            schema.SignatureDefT, signatureKey=key, subgraphIndex=subgraph.index, inputs=sides[0], outputs=sides[1]
        )
        self.model.signatureDefs = [*(self.model.signatureDefs or ()), entry]

    def content(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def _invoked(self):
        interpreter = Interpreter(model_content=self.content(), experimental_op_resolver_type=self.kernels)
        for index in (index for index in self.graph.inputs if self.graph.tensors[index].shapeSignature):
            interpreter.resize_tensor_input(index, self.feeds[index].shape)
        interpreter.allocate_tensors()
        for index, array in self.feeds.items():
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return interpreter

    @property
    def inputs(self):
        return {self.graph.tensors[index].name: array for index, array in self.feeds.items()}

    def expected(self):
        """Returns LiteRT's outputs, then the next value of each state."""
        interpreter, tensors = self._invoked(), self.graph.tensors
        read = dict.fromkeys(x for one in self.graph.operators for x in one.inputs if x >= 0 and tensors[x].isVariable)
        outputs = {tensors[index].name: interpreter.get_tensor(index) for index in self.graph.outputs}
        return outputs | {f"{tensors[index].name}/next": interpreter.get_tensor(index) for index in read}

    def save(self, path, *outputs, runs=True):
        """Writes the file. If the model `runs`, each tensor's shape is stated, as TensorFlow's converter does."""
        self.returns(*outputs)
        is_open = any(tensor.shapeSignature for tensor in self.graph.tensors)
        computed = {index for operator in self.graph.operators for index in operator.outputs}
        for details in self._invoked().get_tensor_details() if runs else ():
            if details["index"] < len(self.graph.tensors):
                tensor = self.graph.tensors[details["index"]]
                tensor.shape = details["shape"].tolist()
                if is_open and details["index"] in computed:
                    tensor.shapeSignature = [-1] * len(tensor.shape)
        path.write_bytes(self.content())
        return path
