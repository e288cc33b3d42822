"""Schedules a language model's matmuls, whose weights keep the source's layout: a row per output, packed or float.

One token has too few outputs to fill a GPU, so the depth is split too. A *unit* sums one slice of the depth for four
outputs and a few rows. Adjacent units read adjacent bytes. A work-group holds the units of some outputs, and adds up
their slices in local memory. In a mixture of experts each row has a matrix of its own, so a unit takes one row.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from converters.ir import Value, ops
from converters.ir.types import F32, I32, ceil_divide
from converters.loops.buffers import Buffer
from converters.loops.elements import accumulate, start_total
from converters.loops.expressions import Apply, Element, Expression, Lane, Local, Number, Pack, apply, convert
from converters.loops.index import ZERO, Index, broadcast_position, unflatten
from converters.loops.nest import locate
from converters.loops.operations import Op
from converters.loops.statements import Axis
from converters.targets.adreno.kernel import KernelBuilder
from converters.targets.adreno.schedules.team import whole_group
from converters.targets.adreno.storage import LANES

_TILE = LANES * LANES
_WORD_BITS = 32
_MOST_ROWS = 8  # The most rows in a unit. They share the three instructions that unpack a weight.
_MOST_SLICES = 16
_BOARD_TEXELS = 512  # 8 KB, which leaves room for several groups in a core.


def rows_of(op: Value) -> int:
    return op.static_size // op.static_shape[-1]


@dataclass(frozen=True)
class _Layout:
    rows: int  # The rows per unit.
    terms: int  # The terms that a unit takes in one step.
    steps: int  # The steps in the whole depth.
    slices: int
    texels: int  # The output texels per work-group.

    @classmethod
    def of(cls, kernel: KernelBuilder, op: Value) -> "_Layout":
        bits, outputs, depth = op.attrs["bits"], op.static_shape[-1], op.operands[0].static_shape[-1]
        rows, device = min(rows_of(op), _MOST_ROWS) if op.prim is ops.project else 1, kernel.device
        if bits is None:
            terms = _TILE if rows == 1 else LANES
        else:  # A step reads up to 16 bytes of a block, which then share the block's scale and its address.
            words = ops.matrix_of(op)[0].static_shape[2] // LANES
            terms = (2 if words % LANES else LANES) * _WORD_BITS // bits
        steps, texels = depth // terms, ceil_divide(outputs, LANES)
        wanted = _MOST_SLICES if rows == 1 else ceil_divide(2 * device.full_launch, texels * rows_of(op) // rows)
        slices = ceil_divide(steps, ceil_divide(steps, min(wanted, _MOST_SLICES)))
        units = min(device.wave_size, _BOARD_TEXELS // rows)
        return cls(rows, terms, steps, slices, min(units // slices, texels))


def _words(kernel: KernelBuilder, packed: Value, output: Index, byte: Index, count: int) -> Local:
    place = kernel.stored(packed, [output, ZERO, ZERO])
    assert place
    row = locate(*place)
    loaded = kernel.nest.touch(replace(row, index=row.index + byte, lanes=count * LANES))
    return kernel.nest.define(Apply(Op.LOAD_WORDS, (loaded,), I32, LANES), "words")


def _tiles(
    kernel: KernelBuilder, op: Value, outputs: Sequence[Index], first: Index, terms: int
) -> Iterator[tuple[Index, Local]]:
    """Yields the weight tiles of one step, each with the index of its first term."""
    nest, bits, matrix = kernel.nest, op.attrs["bits"], ops.matrix_of(op)
    if bits is None:
        with nest.loop(Axis.REDUCTION, terms // LANES, "k") as number:
            term = first + number * LANES
            rows = tuple(kernel.read_texel(matrix[0], [output, term], F32) for output in outputs)
            yield term, nest.define(Apply(Op.TILE_OF_ROWS, rows, F32, _TILE), "tile")
        return
    packed, scales, zeros = matrix
    in_a_word, block = _WORD_BITS // bits, first // (packed.static_shape[2] * 8 // bits)

    def of_block(x: Value) -> Pack:
        return Pack(tuple(convert(kernel.read(x, [output, block]), F32) for output in outputs), F32)

    scale = nest.define(of_block(scales), "scales")
    offset = nest.define(apply(Op.MULTIPLY, apply(Op.MULTIPLY, of_block(zeros), Number(-1, F32)), scale), "offsets")
    loaded = [_words(kernel, packed, output, first // (8 // bits), terms // in_a_word) for output in outputs]
    with nest.loop(Axis.REDUCTION, terms // in_a_word, "k") as number:
        words = nest.define(Pack(tuple(Lane(x, number, I32) for x in loaded), I32), "words")
        for field in range(0, in_a_word, LANES):
            if bits == 4:
                tile = Apply(Op.TILE_OF_NIBBLES, (words, Number(field * bits, I32), scale, offset), F32, _TILE)
            else:
                tile = Apply(Op.TILE_OF_BYTES, (words, scale, offset), F32, _TILE)
            yield first + number * in_a_word + field, nest.define(tile, "tile")


def _texel(board: Buffer, number: Index) -> Element:
    return Element(board, number * LANES, F32, lanes=LANES)


@dataclass(frozen=True)
class _Group:
    kernel: KernelBuilder
    op: Value
    layout: _Layout
    first_texel: Index
    first_row: Index
    board: Buffer  # Local memory, with a texel for each row and unit.
    squares: Buffer | None  # Each unit's sum of squared inputs, if a norm is fused.
    sums: Buffer | None  # Each slice's sum of inputs, if that is a layer norm.

    def _terms(self, row: Index, term: Index) -> Expression:
        x, position = self.op.operands[0], unflatten(row, self.op.static_shape[:-1])
        return self.kernel.read_texel(x, [*broadcast_position(position, x.static_shape[:-1]), term], F32)

    def sum_inputs(self, own: Index) -> None:
        """Sums one slice of the row. A layer norm needs the mean first, since E[x²] − E[x]² would cancel."""
        nest, layout, texels = self.kernel.nest, self.layout, self.op.operands[0].static_shape[-1] // LANES
        assert self.sums
        total = start_total(nest, "sum", F32)
        with nest.loop(Axis.REDUCTION, texels, "k", own, step=ZERO + layout.slices) as texel:
            nest.assign(total, Apply(Op.ADD_DOT, (total, self._terms(ZERO, texel * LANES), Number(1, F32, LANES)), F32))
        nest.assign(nest.element(self.sums, own, written=True), total)

    def _mean(self, sums: Buffer) -> Local:
        nest, total = self.kernel.nest, start_total(self.kernel.nest, "sum", F32)
        with nest.loop(Axis.REDUCTION, self.layout.slices, "slice") as own:
            accumulate(nest, total, "sum", nest.element(sums, own))
        return nest.define(apply(Op.DIVIDE, total, Number(self.op.operands[0].static_shape[-1], F32)), "mean")

    def _first_output(self) -> Index:
        """Returns the matrix row at which the chosen expert starts."""
        if self.op.prim is ops.project:
            return ZERO
        kernel, chosen, experts = self.kernel, self.op.operands[2], self.op.attrs["experts"]
        wanted = kernel.read(chosen, unflatten(self.first_row, chosen.static_shape))
        inside = apply(Op.MINIMUM, apply(Op.MAXIMUM, wanted, ZERO), ZERO + (experts - 1))
        return kernel.nest.index(inside, experts, "expert") * self.op.static_shape[-1]

    def sum_slice(self, unit: Index) -> None:
        kernel, nest, layout, gain = self.kernel, self.kernel.nest, self.layout, self.op.operands[2]
        start, mean = self._first_output(), self._mean(self.sums) if self.sums else None
        texel, own = divmod(unit, layout.slices)
        first_output, last_output = (self.first_texel + texel) * LANES, self.op.static_shape[-1] - 1
        outputs = [start + kernel.at_most(first_output + n, last_output, "output") for n in range(LANES)]
        rows = [kernel.at_most(self.first_row + n, rows_of(self.op) - 1, "row") for n in range(layout.rows)]
        totals = [start_total(nest, "sum", F32, LANES) for _ in rows]
        squares = start_total(nest, "sum", F32) if self.squares else None
        with nest.loop(Axis.REDUCTION, layout.steps, "step", own, step=ZERO + layout.slices) as step:
            for term, tile in _tiles(kernel, self.op, outputs, step * layout.terms, layout.terms):
                for row, total in zip(rows, totals, strict=True):
                    terms = self._terms(row, term)
                    if mean:
                        terms = nest.define(apply(Op.SUBTRACT, terms, mean), "centered")
                    if squares:
                        nest.assign(squares, Apply(Op.ADD_DOT, (squares, terms, terms), F32))
                        terms = apply(Op.MULTIPLY, terms, kernel.read_texel(gain, [term], F32))
                    nest.assign(total, Apply(Op.ADD_TILE_PRODUCTS, (total, terms, tile), F32, LANES))
        for number, total in enumerate(totals):
            nest.assign(nest.touch(_texel(self.board, unit + number * layout.texels * layout.slices), True), total)
        if squares and self.squares:
            nest.assign(nest.element(self.squares, unit, written=True), squares)

    def finish_texel(self, number: Index) -> None:
        nest, layout, op = self.kernel.nest, self.layout, self.op
        row, texel = divmod(number, layout.texels)
        row, output = self.first_row + row, (self.first_texel + texel) * LANES
        with nest.within((row, range(rows_of(op))), (output, range(op.static_shape[-1]))):
            total = start_total(nest, "sum", F32, LANES)
            squares = start_total(nest, "sum", F32) if self.squares else None
            with nest.loop(Axis.REDUCTION, layout.slices, "slice") as part:
                accumulate(nest, total, "sum", nest.touch(_texel(self.board, number * layout.slices + part)))
                if squares and self.squares:
                    accumulate(nest, squares, "sum", nest.element(self.squares, number * layout.slices + part))
            if squares:
                nest.assign(total, apply(Op.MULTIPLY, total, self._inverse_root(squares)))
            self.kernel.finish([*unflatten(row, op.static_shape[:-1]), output], lambda lane, _: Lane(total, lane, F32))

    def _inverse_root(self, squares: Local) -> Expression:
        """Returns the norm's factor. It only scales a row, so it is applied after the products are summed."""
        mean = apply(Op.DIVIDE, squares, Number(self.op.operands[0].static_shape[-1], F32))
        return apply(Op.RSQRT, apply(Op.ADD, mean, Number(self.op.attrs["epsilon"], F32)))


def projection(kernel: KernelBuilder, op: Value) -> None:
    nest, layout, rows = kernel.nest, _Layout.of(kernel, op), rows_of(op)
    has_norm = op.attrs.get("epsilon") is not None
    assert not has_norm or rows == 1
    units = layout.texels * layout.slices
    board = kernel.scratch("board", F32, units * layout.rows * LANES)
    squares = kernel.scratch("squares", F32, units) if has_norm else None
    sums = kernel.scratch("sums", F32, layout.slices) if op.attrs.get("centered") else None
    # Consecutive groups read the same weights, which are then still in the cache.
    groups = ceil_divide(op.static_shape[-1], layout.texels * LANES), ceil_divide(rows, layout.rows)
    with whole_group(kernel, groups, units) as team:
        group = _Group(kernel, op, layout, team.row[0] * layout.texels, team.row[1] * layout.rows, board, squares, sums)
        choices = 1 if op.prim is ops.project else op.static_shape[1]
        used = kernel.count(op.operands[1], rows // choices, "used") * choices
        is_used = used - group.first_row, range(1, rows + 1)
        if sums:
            with team.share(Axis.PARALLEL, layout.slices, "own") as own:
                group.sum_inputs(own)
            team.wait()
        with team.share(Axis.PARALLEL, units, "unit") as unit, nest.within(is_used):
            group.sum_slice(unit)
        team.wait()
        with team.share(Axis.PARALLEL, layout.rows * layout.texels, "texel_number") as number, nest.within(is_used):
            group.finish_texel(number)
