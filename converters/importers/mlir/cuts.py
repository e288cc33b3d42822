"""Names the tensors of an entry function, and finds the operations that a part of it needs."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from converters.formats.mlir.syntax import Block, Function, Operation

_PLACE_IN_TEXT = "line "  # The start of the location that an operation gets if it states none.


def values_read_by(operation: Operation) -> list[str]:
    """Returns the operation's operands, and the outer values that its regions read."""
    return list(dict.fromkeys([*operation.operands, *captured_by(operation)]))


def captured_by(operation: Operation) -> list[str]:
    inside = [op for region in operation.regions for op in region.walk()]
    defined = {name for op in (operation, *inside) for region in op.regions for name in region.arguments}
    defined.update(name for op in inside for name in op.results)
    return list(dict.fromkeys(name for op in inside for name in op.operands if name not in defined))


def operations_within(operation: Operation, functions: Mapping[str, Function]) -> Iterator[Operation]:
    """Yields the operations in its regions, and in the functions that it calls."""
    pending, called = [operation], set()
    while pending:
        holder = pending.pop()
        blocks, callee = list(holder.regions), str(holder.attributes.get("callee"))
        if callee in functions and callee not in called:
            called.add(callee)
            blocks.append(functions[callee].body)
        inner = [op for block in blocks for op in block.operations]
        pending += inner
        yield from inner


def tensor_names(
    body: Block, inputs: Sequence[str], outputs: Sequence[str], name_in_text: Callable[[Operation], str]
) -> dict[str, str]:
    """Maps each SSA value to a name: its operation's location, or its name in the text if there is no location."""
    names = dict(zip(body.operations[-1].operands, outputs, strict=True)) | dict(
        zip(body.arguments, inputs, strict=True)
    )
    uses, operations = Counter(names.values()), body.operations[:-1]
    for operation, following in zip_longest(operations, operations[1:]):
        is_unnamed = operation.location.startswith(_PLACE_IN_TEXT) or not operation.location
        stem = name_in_text(operation) if is_unnamed else operation.location.partition(" at ")[0]
        if following and following.location == operation.location:  # One op of the file became several.
            stem += "/step"
        for number, value in enumerate(operation.results):
            name = f"{stem}#{number}" if len(operation.results) > 1 else stem
            if value not in names:
                uses[name] += 1
                names[value] = f"{name}:{uses[name]}" if uses[name] > 1 else name
    return names


@dataclass(frozen=True)
class FunctionPart:
    """A part of a function. `inputs` and `outputs` map their new names to SSA values."""

    inputs: Mapping[str, str]
    operations: Sequence[Operation]
    outputs: Mapping[str, str]


def function_part(
    body: Block, names: Mapping[str, str], inputs: Sequence[str], outputs: Mapping[str, str]
) -> FunctionPart:
    """Finds the operations that `outputs` need, if the values `inputs` become arguments."""
    needed, kept = set(outputs.values()), []
    for operation in reversed(body.operations[:-1]):
        if any(value in needed and value not in inputs for value in operation.results):
            kept.append(operation)
            needed.update(values_read_by(operation))
    arguments = {names[value]: value for value in (*inputs, *body.arguments) if value in needed}
    return FunctionPart(arguments, kept[::-1], outputs)
