"""`quantized_io`: drops the quantize after each float input, and the dequantize before each float output."""

from converters.diagnostics import Code, warning
from converters.ir import Graph, TensorType, Value, ops, parameter
from converters.ir.rewrite import rewrite_graph
from converters.ir.types import is_float
from converters.manifest import TensorInfo
from converters.passes import PassContext
from converters.passes.quantized_lowering.sink import is_float_cast


def _shared_grid(edge_ops: list[Value], prim: object) -> ops.Quantization | None:
    grids = [ops.Quantization.of(op) if op.prim is prim else None for op in edge_ops]
    first = grids[0] if grids else None
    return first if first and first.per_tensor and all(grid and first.same_grid(grid) for grid in grids) else None


def drop_float_edges(graph: Graph, context: PassContext, through_casts: bool) -> Graph:
    """Makes the inputs and outputs integers, and records their scales and zero points in the manifest.

    %in0: f32 = input                      %in0: i8 = input
    %0: i8 = quantize(%in0, s, z)
    %1: i8 = quantized(%0)            →    %1: i8 = quantized(%in0)
    output dequantize(%1, t, y)            output %1
    """

    def describe(info: TensorInfo, grid: ops.Quantization | None, role: str) -> None:
        if grid:
            info.scale, info.zero_point = float(grid.scale), int(grid.zero)
        else:
            message = f'{role} "{info.name}" stays {info.dtype}: the model does not quantize it with one fixed scale.'
            hint = "Quantize the whole model statically."
            if context.manifest.options.get("quantize"):
                hint = "The quantizer leaves the node beside it in float. Cut the model there, or keep it as it is."
            context.diagnostics.append(warning(Code.FLOAT_INTERFACE, message, hint))

    outputs, inputs = dict(graph.outputs), dict(graph.inputs)
    for info in context.manifest.outputs:
        if is_float((value := outputs[info.name]).dtype):
            last = value.operands[0] if through_casts and is_float_cast(value) else value
            describe(info, grid := _shared_grid([last], ops.dequantize), "Output")
            outputs[info.name] = last.operands[0] if grid else value
    replaced: dict[Value, Value] = {}
    for info in context.manifest.inputs:
        if is_float((value := inputs[info.name]).dtype):
            users = graph.users[value]
            if through_casts and len(users) == 1 and is_float_cast(users[0]) and not graph.is_output(users[0]):
                users = graph.users[users[0]]
            grid = None if graph.is_output(value) else _shared_grid(users, ops.quantize)
            describe(info, grid, "Input")
            if grid:
                inputs[info.name] = parameter(TensorType(grid.dtype, value.shape))
                info.ties_away = users[0].attrs["ties_away"]
                replaced |= dict.fromkeys(users, inputs[info.name])
    return rewrite_graph(Graph(graph.inputs, outputs), lambda op, _: replaced.get(op), inputs)
