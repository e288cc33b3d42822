"""Prints the loop IR as C for the DSP."""

from converters.loops.c_printer import CPrinter
from converters.loops.expressions import Apply
from converters.loops.operations import Op
from converters.loops.statements import Call


class HexagonPrinter(CPrinter):
    def application(self, node: Apply, operands: list[str]) -> str:
        if node.op in (Op.FIRST_OF_PART, Op.END_OF_PART):
            return f"{node.op.text}({operands[0]}, part)"
        return super().application(node, operands)

    def call(self, node: Call, addresses: list[str]) -> str:
        sizes = ", ".join(f".{name} = {size}" for name, size in node.sizes.items())
        arguments = [*addresses, "part" if node.is_shared else "WHOLE", f"({node.function}_shape){{{sizes}}}"]
        return f"{node.function}({', '.join(arguments)})"
