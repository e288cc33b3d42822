"""Control flow, calls to outside, and ops that only annotate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from converters.diagnostics import NodeError
from converters.importers.mlir.walker import Node
from converters.importers.stablehlo.ops.indexing import top_k
from converters.importers.stablehlo.ops.regions import ScalarFunction
from converters.importers.stablehlo.ops.table import stablehlo_op
from converters.ir import Value, ops

# Known custom calls and composites.
_BY_NAME: dict[str, Callable[[Sequence[Value], Node], Sequence[Value]]] = {
    **dict.fromkeys(("mhlo.erf", "chlo.erf"), lambda x, _: [ops.erf(*x)]),
    **dict.fromkeys(("mhlo.topk", "chlo.top_k", "TopK"), lambda x, node: top_k(x[0], node.shape[-1])),
    "mhlo.tan": lambda x, _: [ops.in_float32(ops.tan, *x)],
    "Sharding": lambda x, _: x,
}


@stablehlo_op("while")
def while_(*first: Value, node: Node) -> list[Value]:
    return node.loop(first)


@stablehlo_op("if")
def if_(condition: Value, *, node: Node) -> list[Value]:
    return node.conditional(condition)


@stablehlo_op("case")
def case(index: Value, *, node: Node) -> list[Value]:
    """An index out of range takes the last branch."""
    chosen = ops.select(index < 0, len(node.regions) - 1, index)

    def among(first: int, end: int) -> list[Value]:
        """By halves, so that many branches nest only a little."""
        if end - first == 1:
            return node.regions[first]([])
        middle = (first + end) // 2
        return ops.conditional(chosen < middle, lambda: among(first, middle), lambda: among(middle, end))

    return among(0, len(node.regions))


@stablehlo_op("composite")
def composite(
    *operands: Any, name: str, decomposition: str, composite_attributes: Any = None, version: int = 0, node: Node
) -> list[Value]:
    return list(_BY_NAME[name](operands, node)) if name in _BY_NAME else node.walker.call(decomposition, operands)


@stablehlo_op("custom_call")
def custom_call(*operands: Any, node: Node, **_: Any) -> list[Value]:
    name = node.operation.attributes["call_target_name"]
    if name not in _BY_NAME:
        hint = "It calls code outside the module. Export the model without it, or do this step in the application."
        raise NodeError(f'the custom call "{name}" is not supported', hint)
    return list(_BY_NAME[name](operands, node))


@stablehlo_op("rng", "rng_bit_generator")
def random(*operands: Value, **_: Any) -> Value:
    raise NodeError(
        "its result is up to the implementation, so it can't be verified", "Pass random values as an input."
    )


@stablehlo_op("map")
def map_(*tensors: Value, dimensions: Sequence[int], node: Node) -> list[Value]:
    return ScalarFunction.of(node.regions[0], [x.dtype for x in tensors])(*tensors)


@stablehlo_op("optimization_barrier", "sdy.sharding_constraint")
def unchanged(*operands: Any, sharding: Any = None) -> list[Any]:
    return list(operands)


@dataclass(frozen=True)
class Tuple:
    """Its parts are known while importing, so none reaches the core IR."""

    parts: tuple[Any, ...]


@stablehlo_op("tuple")
def tuple_(*parts: Any) -> Tuple:
    return Tuple(parts)


@stablehlo_op("get_tuple_element")
def get_tuple_element(whole: Tuple, *, index: int) -> list[Any]:
    return [whole.parts[index]]
