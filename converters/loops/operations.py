"""The operations of the loop IR, with their types. On vectors they work lane by lane."""

from enum import Enum

from converters.ir import AnyPrimitive, DType, ops
from converters.ir.graph import PRIMITIVES
from converters.ir.types import BOOL, F32, I32


class Op(Enum):
    """An operation has a name, an operand count and, if it differs from the operands', a result type."""

    # These match the core primitives of the same names.
    ABS = "abs", 1
    ADD = "add", 2
    AND = "and", 2
    BITCAST = "bitcast", 1
    CEIL = "ceil", 1
    CONVERT = "convert", 1
    COS = "cos", 1
    DIVIDE = "divide", 2
    EQUAL = "equal", 2, BOOL
    EXP = "exp", 1
    FLOOR = "floor", 1
    GREATER = "greater", 2, BOOL
    GREATER_EQUAL = "greater_equal", 2, BOOL
    LOG = "log", 1
    MAXIMUM = "maximum", 2
    MINIMUM = "minimum", 2
    MULTIPLY = "multiply", 2
    NEGATE = "negate", 1
    NOT = "not", 1
    OR = "or", 2
    POWER = "power", 2
    RECIPROCAL = "reciprocal", 1
    REMAINDER = "remainder", 2
    ROUND_EVEN = "round_even", 1
    RSQRT = "rsqrt", 1
    SELECT = "select", 3
    SHIFT_LEFT = "shift_left", 2
    SHIFT_RIGHT = "shift_right", 2
    SIGMOID = "sigmoid", 1
    SIN = "sin", 1
    SQRT = "sqrt", 1
    SUBTRACT = "subtract", 2
    TANH = "tanh", 1
    XOR = "xor", 2

    MULTIPLY_ADD = "multiply_add", 3
    STEPS = "steps", 1, I32  # Rounds a float as `quantize` does, to within ±2^17.
    LARGER = "larger", 2, BOOL  # Like GREATER, but NaN is the largest.
    CEIL_LOG2 = "ceil_log2", 1
    BITONIC_LOW = "bitonic_low", 2  # The lower of the two indices that a pair compares in a bitonic sort round.
    BITONIC_HIGH = "bitonic_high", 3

    # These take int32, don't overflow in between, and round half up.
    SCALE_DOWN = "scale_down", 3  # a × b / 2^(32 + c)
    SCALE_DOWN_TWICE = "scale_down_twice", 3  # The same with TOSA's double rounding.
    SHIFTED_PRODUCT = "shifted_product", 3  # a × b / 2^c, for a c from 2 to 31.
    ROUNDED_PRODUCT = "rounded_product", 2  # a × b / 2^31
    SHORT_PRODUCT = "short_product", 2  # a × b / 2^15, for a b of 16 bits. Only this one rounds down.
    LEADING_ZEROS = "leading_zeros", 1
    DECAY = "decay", 1  # exp(x) for an x that is not positive.

    # A word is four bytes in an int32, the first in its lowest bits.
    LOAD_WORDS = "load_words", 1, I32  # Loads an element of 4, 8, 12 or 16 bytes.
    WORD_OF_LANES = "word_of_lanes", 1, I32
    DOT_BYTES = "dot_bytes", 3  # c + the products of a's unsigned bytes and b's signed ones. It must not overflow.

    # A tile is sixteen floats: four terms, each for four outputs.
    TILE_OF_NIBBLES = "tile_of_nibbles", 4, F32  # Unpacks a word per output, given a first bit, scales and offsets.
    TILE_OF_BYTES = "tile_of_bytes", 3, F32
    TILE_OF_ROWS = "tile_of_rows", 4, F32  # Builds a tile from four terms per output.
    ADD_TILE_PRODUCTS = "add_tile_products", 3  # Adds four terms times a tile to the totals.
    ADD_DOT = "add_dot", 3  # Adds the dot product of two texels to a total.

    TEXEL_OR_ZEROS = "texel_or_zeros", 1  # Reads an image. Row -1 gives zeros.

    # These give the range of a loop's iterations that the current thread takes.
    FIRST_OF_PART = "first_of_part", 1
    END_OF_PART = "end_of_part", 1

    # These identify the work item within a launch.
    GLOBAL_ID = "global_id", 0, I32
    GROUP_ID = "group_id", 0, I32
    LOCAL_ID = "local_id", 0, I32
    LOCAL_SIZE = "local_size", 0, I32

    def __init__(self, text: str, arity: int, result: DType | None = None) -> None:
        self.text, self.arity, self.result = text, arity, result


OP_OF_PRIMITIVE: dict[AnyPrimitive, Op] = {PRIMITIVES[op.text]: op for op in Op if op.text in PRIMITIVES}


def combiner(kind: ops.ReduceKind, dtype: DType) -> Op:
    return OP_OF_PRIMITIVE[ops.combiner_of(kind, dtype)]
