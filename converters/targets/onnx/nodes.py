"""Collects the nodes of a model under unique names, and writes the arithmetic on its open dimensions."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from converters.ir import Array, DType
from converters.ir.symbols import Atom, Dim, Least, Size, is_symbolic
from converters.ir.types import I64


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken, self._tries = set(taken), Counter[str]()

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._tries[wanted] += 1
            name = f"{wanted}_{self._tries[wanted]}"
        self._taken.add(name)
        return name


class Nodes:
    """Builds nodes and initializers. Its methods take and return tensors by name."""

    def __init__(self, tensors: Names, nodes: Names, store: Callable[[Array, str], TensorProto]) -> None:
        self.tensors, self.node_names, self._store = tensors, nodes, store
        self.nodes: list[NodeProto] = []
        self.initializers: list[TensorProto] = []
        self.owner = "model"  # The source node that new nodes and tensors are named after.
        self.sizes: dict[Any, str] = {}  # Maps a symbolic size, or an atom of one, to its tensor of one int64.

    def several(self, op_type: str, inputs: Sequence[str], count: int, **attributes: Any) -> list[str]:
        name = self.node_names.fresh(f"{self.owner}/{op_type}")
        outputs = [self.tensors.fresh(f"{name}_output") for _ in range(count)]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, name, **attributes))
        return outputs

    def add(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.several(op_type, inputs, 1, **attributes)[0]

    def constant(self, data: Any, dtype: DType | None = None) -> str:
        self.initializers.append(self._store(np.asarray(data, dtype), self.tensors.fresh(f"{self.owner}/constant")))
        return self.initializers[-1].name

    def cast(self, x: str, dtype: DType) -> str:
        return self.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))

    @contextmanager
    def subgraph(self) -> Iterator[list[NodeProto]]:
        outer = self.nodes, self.sizes
        self.nodes, self.sizes = [], dict(self.sizes)
        yield self.nodes
        self.nodes, self.sizes = outer

    def _atom(self, atom: Atom) -> str:
        if atom not in self.sizes and not isinstance(atom, str):
            self.sizes[atom] = self.add("Min" if isinstance(atom, Least) else "Div", *map(self.size, atom.parts))
        return self.sizes[atom]

    def _joined(self, op_type: str, tensors: Iterable[str]) -> str:
        return reduce(lambda a, b: self.add(op_type, a, b), tensors)

    def size(self, size: Dim) -> str:
        if not isinstance(size, Size):
            return self.constant([size], I64)
        if size not in self.sizes:
            terms = []
            for term, coefficient in size.terms.items():
                number = [] if term and coefficient == 1 else [self.size(coefficient)]
                terms.append(self._joined("Mul", [*map(self._atom, term), *number]))
            self.sizes[size] = self._joined("Add", terms)
        return self.sizes[size]

    def vector(self, sizes: Sequence[Dim]) -> str:
        if not is_symbolic(sizes):
            return self.constant(sizes, I64)
        return self.add("Concat", *map(self.size, sizes), axis=0)
