"""Writes a plan into the graph, as quantize and dequantize ops."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from converters.engines.reference import Arrays
from converters.ir import Array, Graph, Origin, Role, Value, constant, ops
from converters.ir.builder import PARAMETER, building, credited_to, current_builder
from converters.ir.rewrite import rebuilt, rewrite_graph
from converters.ir.types import F32, I8, I16, U8, compact
from converters.passes.quantized_lowering.sink import keeps_values, with_constant
from converters.quantizer.layers import Layer
from converters.quantizer.plan import FLOAT, WIDE_WEIGHTS, PrecisionPlan
from converters.quantizer.simulator import Simulator
from converters.quantizer.weights import Rounded, WeightRounder, bias_in_sums, mean_result, output_axis
from converters.targets.onnx.grids import on_grid

_LARGE_CONSTANT = 4096  # Elements. A smaller one is not worth rounding.


def _built(layer: Layer, operands: dict[Value, Value]) -> Value:
    for op in layer.ops:
        with credited_to(op):
            operands[op] = rebuilt(op, [operands[x] for x in op.operands])
    return operands[layer.result]


def _only_casts_pixels(layer: Layer, plan: PrecisionPlan) -> bool:
    """True for a cast of bytes whose result is stored in steps of 1. They are on that grid already."""
    is_cast, grid = layer.kind == "cast" and len(layer.ops) == 1, plan.stored.get(layer.result)
    return is_cast and layer.core.operands[0].dtype == U8 and grid is not None and grid.dtype == I8 and grid.scale == 1


def _with_grids(plan: PrecisionPlan, build: Callable[[Layer, dict[Value, Value]], Value]) -> Graph:
    """Inserts quantize and dequantize pairs around the layers. `build` builds a layer from its new operands."""
    layers = plan.calibrated.layers
    inner = {op for layer in layers.all for op in layer.ops[:-1]}

    def insert(op: Value, new: Mapping[Value, Value]) -> Value | None:
        def operand(x: Value) -> Value:
            is_input = not x.operands and x in plan.stored
            return on_grid(x, plan.stored[x]) if is_input else new[x]

        if op in inner:
            return op  # Its layer builds it.
        if op in layers.views:
            view, grid = rebuilt(op, [operand(x) for x in op.operands]), plan.grid_stored(op)
            return on_grid(view, grid) if grid and not (keeps_values(op) or op.prim is ops.convert) else view
        if (layer := layers.by_result.get(op)) is None:
            return None
        operands = {x: operand(x) for one in layer.ops for x in one.operands if x not in layer.ops}
        operands |= {x: on_grid(operands[x], grid) for x in layer.reads if (grid := plan.grid_read(layer, x))}
        if _only_casts_pixels(layer, plan):
            return ops.dequantize(new[op.operands[0]], constant(1, F32), constant(0, U8))
        result = build(layer, operands)
        return on_grid(result, plan.stored[op]) if op in plan.stored else result

    graph = rewrite_graph(layers.graph, insert)
    outputs = dict(graph.outputs)
    with building() as builder:
        for name, x in graph.outputs.items():
            if x.prim is PARAMETER and x in plan.stored:  # An input may be an output as it is.
                builder.origins = (Origin(name, "Output"),)
                outputs[name] = on_grid(x, plan.stored[x])
    return Graph(graph.inputs, outputs)


class Inserter:
    """Builds the quantized graph for a plan, and caches the rounded weights from one plan to the next."""

    def __init__(
        self, corrects_bias: bool, weights: WeightRounder, simulator: Simulator, samples: Sequence[Arrays]
    ) -> None:
        self._corrects_bias, self._simulator, self._samples = corrects_bias, simulator, samples
        self._weights, self._coarser = weights, dict[tuple[Value, bytes], Rounded]()
        self._weight_errors: dict[tuple[Value, Rounded], Array] = {}

    def graph_for(self, plan: PrecisionPlan) -> Graph:
        input_errors = self._input_errors(plan) if plan.corrects_inputs else {}

        def quantized(layer: Layer, operands: dict[Value, Value]) -> Value:
            if plan.bits[layer] != FLOAT:
                with credited_to(layer.core):
                    operands |= self._constants_of(layer, plan, input_errors.get(layer.core))
            return _built(layer, operands)

        return _with_grids(plan, quantized)

    def _input_errors(self, plan: PrecisionPlan) -> dict[Value, Array]:
        """Measures, for each product, the mean error per channel that rounding has added since the products before it.

        A weak channel beside a strong one loses its mean. Where ranges clip, an error of over half a step comes
        from that instead: it belongs to a few large values, and a bias would spread it over all.
        """
        errors: dict[Value, Value] = {}
        limits: dict[Value, float] = {}

        def restarted(layer: Layer, operands: dict[Value, Value]) -> Value:
            if layer.kind != "product":
                return _built(layer, operands)
            x, weight, *_ = layer.core.operands
            if plan.bits[layer] == 8 and weight.is_constant and layer.bias is not None:
                errors[layer.core] = ops.mean(operands[x] - x, axes=range(x.rank - 1))
                limits[layer.core] = np.inf if plan.method == "minmax" else float(plan.grid_seen(layer, x).scale) / 2
            return layer.result

        _, means = self._simulator.observe(_with_grids(plan, restarted), {}, errors, self._samples)
        return {product: np.clip(mean, -limits[product], limits[product]) for product, mean in means.items()}

    def _constants_of(self, layer: Layer, plan: PrecisionPlan, input_errors: Array | None) -> dict[Value, Value]:
        """Returns a layer's constants that are quantized, each with its replacement."""
        core, dtype = layer.core, I16 if plan.bits[layer] == WIDE_WEIGHTS else I8
        if layer.kind == "embedding":
            table = core.operands[0]
            if plan.mixes_widths and dtype == I8:
                return {table: self._weights(table, core.attrs["axis"]).dequantized()}
            return {table: self._weights(table, None, I8 if plan.bits[layer] == 8 else I16).dequantized()}
        if layer.kind == "arithmetic" and len(layer.ops) == 1 and plan.mixes_widths:
            rounded_ones = (x for x in core.operands if x is not layer.points and _is_rounded(x, core))
            return {x: self._weights(x, None, I16).dequantized() for x in rounded_ones}
        if layer.kind != "product":
            return {}
        x, weight, *_ = core.operands
        if not weight.is_constant:
            return {x: self._weights(x, None, dtype).dequantized()} if x.is_constant else {}
        rounded = self._weights(weight, axis := output_axis(core), dtype)
        if layer.bias is None:
            return {weight: rounded.dequantized()}
        bias = np.broadcast_to(layer.bias.array.reshape(-1), rounded.scale.size)
        grid = plan.grid_seen(layer, x)
        least = np.abs(bias).reshape(rounded.scale.shape) / grid.scale / 2**29
        if dtype == I8 and (least > rounded.scale).any():  # A faint channel gets a scale at which its bias fits int32.
            if (wanted := (core, least.tobytes())) not in self._coarser:
                self._coarser[wanted] = Rounded.of(weight.array, axis, dtype, least)
            rounded = self._coarser[wanted]
        if self._corrects_bias and dtype == I8:
            if (key := (core, rounded)) not in self._weight_errors:
                self._weight_errors[key] = mean_result(
                    core, rounded.stored * rounded.scale - weight.array, plan.calibrated.channel_means[x]
                )
            bias = bias - self._weight_errors[key]
        if input_errors is not None:
            bias = bias - mean_result(core, weight.array, input_errors)
        shape = (1,) * (layer.bias.rank - 1) + bias.shape
        in_sums = bias_in_sums(bias.reshape(shape), grid.scale * rounded.scale.reshape(shape))
        return {weight: rounded.dequantized(), layer.bias: in_sums}


def _is_rounded(x: Value, op: Value) -> bool:
    """True if a constant of an arithmetic op is quantized. Small ones that an affine form can take stay exact."""
    if not x.is_constant or x.size == 1 or not np.isfinite(compact(x.array)).all():
        return False
    return with_constant(op) is None or compact(x.array).size == x.array.size > _LARGE_CONSTANT


def with_conversion_origins(graph: Graph) -> Graph:
    """Gives each inserted quantize and dequantize its role, so that no layer is credited to another.

    Each keeps the name of the user's node that it was inserted for, since errors and costs may name no other.
    """
    roles = {ops.quantize: Role.QUANTIZE, ops.dequantize: Role.DEQUANTIZE}

    def credit(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim in roles:
            current_builder().origins = tuple(owner._replace(role=roles[op.prim]) for owner in op.origins[:1])
        return None

    return rewrite_graph(graph, credit)
