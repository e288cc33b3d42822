from converters.diagnostics import Code, NodeError
from converters.importers.mlir.table import Importers
from converters.ir import Value

tosa_op = Importers("tosa")


def known(value: Value, what: str) -> list[int]:
    if not value.is_constant:
        raise NodeError(f"its {what} must be known at conversion time", "Make it a constant.", Code.DYNAMIC_OPERAND)
    return [int(number) for number in value.array.reshape(-1)]


def zero_points(*values: Value) -> list[int]:
    return [known(value, "zero point")[0] for value in values]
