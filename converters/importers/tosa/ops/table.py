from converters.importers.operands import known, known_number
from converters.importers.registry import Registry
from converters.ir import Value
from converters.ir.types import is_integer, require

tosa_op = Registry("tosa")


def known_ints(value: Value, what: str, count: int) -> list[int]:
    fits = is_integer(value.dtype) and value.size == count
    require(fits, f"its {what} is {value.type}, where {count} whole numbers are needed")
    return [int(number) for number in known(value, what).flat]


def zero_points(*values: Value) -> list[int]:
    require(all(value.size == 1 for value in values), "a zero point is not one number")
    return [int(known_number(value, "zero point")) for value in values]
