"""The loop nest of a scatter, which can't be computed one element at a time."""

from converters.ir import Value
from converters.loops.elements import Reader
from converters.loops.expressions import (
    apply,
)
from converters.loops.index import ZERO, Index, Variable, flatten
from converters.loops.operations import combiner
from converters.loops.statements import Axis


def scatter_column(reader: Reader, op: Value, column: Index, owner: Index = ZERO, owners: int = 1) -> None:
    """Scatters into one column, in the rows with row % owners == owner. Owners share no element, so they can't race."""
    (x, indices, updates), nest, kind, rows = op.operands, reader.nest, op.attrs["kind"], op.static_shape[0]
    shared = owners > 1
    if reader.buffers.get(x) is not nest.result:
        with nest.loop(
            Axis.PARALLEL, rows, "row", owner if shared else None, step=ZERO + owners if shared else None
        ) as row:
            first = reader.read(x, [row, column])
            nest.assign(nest.element(nest.result, flatten([row, column], op.static_shape), written=True), first)
    with nest.loop(Axis.SEQUENTIAL, indices.static_size, "u") as number:
        wanted = nest.define(reader.read(indices, [number]), "wanted")
        with nest.within((Index.of(Variable(wanted.name, -1, rows)), range(rows))):
            row = nest.named(wanted, rows)
            with nest.within((divmod(row, owners)[1] - owner, range(1))):
                update = reader.read(updates, [number, column])
                place = nest.element(nest.result, flatten([row, column], op.static_shape), written=True)
                nest.assign(place, apply(combiner(kind, op.dtype), place, update) if kind else update)
