"""Imports control flow, custom calls, and the ops that only annotate."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from converters.diagnostics import Code, NodeError
from converters.importers.mlir.walker import MlirNode
from converters.importers.operands import dims, known
from converters.importers.stablehlo.ops.indexing import top_k
from converters.importers.stablehlo.ops.reductions import dynamic_reduce_window
from converters.importers.stablehlo.ops.regions import ScalarFunction
from converters.importers.stablehlo.ops.table import stablehlo_op
from converters.importers.stablehlo.sizes import assume
from converters.ir import Value, ops
from converters.ir.symbols import example_of


def _shape_assertion(operands: Sequence[Value], node: MlirNode) -> list[Value]:
    """Turns an assertion into a constraint.

    The operands are its condition, then the sizes {0}, {1}, … of its message.
    """
    if assume(operands[0]):
        return []
    sizes = {f"{{{number}}}": example_of(known(x, "size").item()) for number, x in enumerate(operands[1:])}
    stated = str(node.operation.attributes.get("error_message", "")).partition(" Please see http")[0]
    message = re.sub(r"\{\d+\}", lambda found: str(sizes.get(found[0], found[0])), stated)[:600].rstrip(" ,.")
    hint = "Give sizes, and bounds in max_dims, that the module accepts."
    raise NodeError(f"the input shapes fail its assertion: {message}", hint, Code.INVALID_OPTION)


def _static_top_k(operands: Sequence[Value], node: MlirNode) -> Sequence[Value]:
    stated = node.operation.attributes
    count = (stated.get("composite_attributes") or stated.get("mhlo.attributes") or {}).get("k")
    return top_k(operands[0], node.shape[-1] if count is None else count)


# The custom calls and composites that have importers. With open dimensions, a custom call's last operands are the
# shapes of its results.
_BY_NAME: dict[str, Callable[[Sequence[Value], MlirNode], Sequence[Value]]] = {
    **dict.fromkeys(("mhlo.erf", "chlo.erf"), lambda x, _: [ops.erf(x[0])]),
    **dict.fromkeys(("mhlo.topk", "chlo.top_k", "TopK"), _static_top_k),
    "mhlo.tan": lambda x, _: [ops.in_float32(ops.tan, x[0])],
    "Sharding": lambda x, _: x[:1],
    "shape_assertion": _shape_assertion,
    "stablehlo.dynamic_reduce_window": dynamic_reduce_window,
    "stablehlo.dynamic_top_k": lambda x, _: top_k(x[0], dims(x[1], "k")[0]),
}


@stablehlo_op("while")
def while_(*first: Value, node: MlirNode) -> list[Value]:
    return node.loop(first)


@stablehlo_op("if")
def if_(condition: Value, *, node: MlirNode) -> list[Value]:
    return node.conditional(condition)


@stablehlo_op("case")
def case(index: Value, *, node: MlirNode) -> list[Value]:
    """Builds nested conditionals. An index out of range takes the last branch."""
    chosen = ops.select(index < 0, len(node.regions) - 1, index)

    def among(first: int, end: int) -> list[Value]:
        """Halves the range of branches, so that many of them nest only a little."""
        if end - first == 1:
            return node.regions[first]([])
        middle = (first + end) // 2
        return ops.conditional(chosen < middle, lambda: among(first, middle), lambda: among(middle, end))

    return among(0, len(node.regions))


@stablehlo_op("composite")
def composite(
    *operands: Any, name: str, decomposition: str, composite_attributes: Any = None, version: int = 0, node: MlirNode
) -> list[Value]:
    return list(_BY_NAME[name](operands, node)) if name in _BY_NAME else node.walker.call(decomposition, operands)


@stablehlo_op("custom_call")
def custom_call(*operands: Any, node: MlirNode, **_: Any) -> list[Value]:
    name = node.operation.attributes["call_target_name"]
    if name not in _BY_NAME:
        hint = "It calls code outside the module. Export the model without it, or do this step in the application."
        raise NodeError(f'the custom call "{name}" is not supported', hint)
    return list(_BY_NAME[name](operands, node))


@stablehlo_op("rng", "rng_bit_generator")
def random(*operands: Value, **_: Any) -> Value:
    raise NodeError("its result is implementation-defined, so it can't be verified", "Pass random values as an input.")


@stablehlo_op("map")
def map_(*tensors: Value, dimensions: Sequence[int], node: MlirNode) -> list[Value]:
    return ScalarFunction.of(node.regions[0], [x.dtype for x in tensors])(*tensors)


@stablehlo_op("optimization_barrier", "sdy.sharding_constraint")
def unchanged(*operands: Any, sharding: Any = None) -> list[Any]:
    return list(operands)


@dataclass(frozen=True)
class Tuple:
    """A StableHLO tuple. Its parts are known while importing, so none reaches the core IR."""

    parts: tuple[Any, ...]


@stablehlo_op("tuple")
def tuple_(*parts: Any) -> Tuple:
    return Tuple(parts)


@stablehlo_op("get_tuple_element")
def get_tuple_element(whole: Tuple, *, index: int) -> list[Any]:
    return [whole.parts[index]]
