"""Parses MLIR text: any op in the generic form, and TOSA's in each custom form that some version of LLVM prints.

No single build of LLVM reads all of those forms.
"""

import binascii
import re
from pathlib import PurePosixPath
from typing import Any

from converters.formats.mlir.attributes import AttributeParser, Resource, from_bytes
from converters.formats.mlir.scanner import NAME, MlirSyntaxError
from converters.formats.mlir.syntax import Block, Function, Operation, Type, Unreadable

_VALUE = re.compile(rb"%[\w$.-]+(?:#\d+)?")
_COUNT = re.compile(rb"\d{1,4}")
_LABEL = re.compile(rb"\^[\w$.-]+")
_ALIAS = re.compile(rb"[#!][\w$.]+(?=\s*=)")
_CLAUSE = re.compile(rb"(?!loc\()\w+(?=[(<])")
_VISIBILITY = re.compile(rb"(?:public|private|nested)\b")
_LOCATION_PART = re.compile(r'"((?:[^"\\]|\\.)*+)"(?::(\d+):(\d+))?|(#[\w$.]+)')
_MOST_LOCATION_PARTS = 64
_TERMINATORS = ("return", "func.return", "tosa.yield")


def parse_module(text: bytes) -> dict[str, Function]:
    """Returns the module's functions by name. Raises MlirSyntaxError."""
    return _Parser(text).module()


class _Parser(AttributeParser):
    def __init__(self, text: bytes) -> None:
        super().__init__(text.removeprefix(b"\xef\xbb\xbf"))
        self._functions: dict[str, Function] = {}
        self._locations: dict[Operation, str] = {}
        self._resources: dict[str, Any] = {}

    def module(self) -> dict[str, Function]:
        while not self._at_end():
            if alias := self.match(_ALIAS):
                self.expect(b"=")
                self.aliases[alias] = self.type() if alias[0] == "!" else self.attribute()
            elif self.accept(b"{-#"):
                self._read_resources()
            else:
                self._operation()
        for operation in (op for function in self._functions.values() for op in function.body.walk()):
            operation.location = self._described(self._locations.get(operation, "")) or operation.location
            for name, attribute in operation.attributes.items():
                if isinstance(attribute, Resource):
                    operation.attributes[name] = self._resolved(attribute, operation)
        return self._functions

    def _at_end(self) -> bool:
        self.skip_space()
        return self.at >= len(self.text)

    def _read_resources(self) -> None:
        def entry() -> None:
            name = self.symbol()
            self.expect(b":")
            if self.accept(b"{"):
                self.listed(entry, b"}")
            else:
                self._resources[name] = self.raw_string() if self.sees(b'"') else self.attribute()

        self.listed(entry, b"#-}")

    def _resolved(self, resource: Resource, operation: Operation) -> Any:
        if not isinstance(digits := self._resources.get(resource.name), bytes):
            return Unreadable("its data was left out when the module was printed")
        try:
            # Skip "0x" and the alignment.
            return from_bytes(binascii.unhexlify(memoryview(digits)[10:]), resource.type)
        except ValueError as problem:
            raise MlirSyntaxError(f"{operation.location}: its resource is malformed: {problem}") from None

    def _described(self, location: str) -> str:
        """Describes a location by its first name and its first position in a file, following aliases."""
        name = place = ""
        pending = _LOCATION_PART.findall(location)[::-1]
        for _ in range(_MOST_LOCATION_PARTS):
            if not pending or place:
                break
            text, line, column, alias = pending.pop()
            if alias:
                pending += _LOCATION_PART.findall(str(self.aliases.get(alias, "")))[::-1]
                continue
            text = AttributeParser(f'"{text}"'.replace("\n", " ").encode()).string()
            if not line:
                name = name or text
            elif text == "-":  # "-" is the parsed text itself, which has no file name.
                place = f"line {line}, column {column}"
            elif line != "0":
                place = f"{PurePosixPath(text).name}:{line}:{column}"
        return f"{name} at {place}" if name and place else name or place

    def _value(self) -> str:
        name = self.token(_VALUE, "a value such as %0")
        return name if "#" in name else f"{name}#0"

    def _location(self) -> str:
        return str(self.attribute()) if self.sees(b"loc(") else ""

    def _results(self) -> list[str]:
        def group() -> list[str]:
            name = self.token(_VALUE, "a value such as %0")
            return [f"{name}#{n}" for n in range(int(self.token(_COUNT, "a count")) if self.accept(b":") else 1)]

        if not self.sees(b"%"):
            return []
        names = [name for found in self.listed(group) for name in found]
        self.expect(b"=")
        return names

    def _operation(self) -> Operation:
        place, names = self.place(), self._results()
        is_generic = self.sees(b'"')
        operation = Operation(self.string() if is_generic else self.token(NAME, "an operation"), location=place)
        types = self._generic(operation) if is_generic else self._custom(operation)
        if names and len(names) != len(types):
            raise MlirSyntaxError(f"{place}: {len(names)} results are named, but the op has {len(types)}")
        operation.results = dict(zip(names or (f"unnamed#{n}" for n in range(len(types))), types, strict=True))
        self._locations[operation] = self._location()
        if operation.name == "func.func" and operation.regions and operation.regions[0].operations:
            self._add_function(operation)
        return operation

    def _add_function(self, operation: Operation) -> None:
        def dictionaries(name: str) -> list[dict[str, Any]]:
            found = operation.attributes.get(name)
            return [x if isinstance(x, dict) else {} for x in found] if isinstance(found, list) else []

        name, visibility = str(operation.attributes.get("sym_name")), str(operation.attributes.get("sym_visibility"))
        self._functions[name] = Function(
            name, operation.regions[0], visibility != "private", dictionaries("arg_attrs"), dictionaries("res_attrs")
        )

    def _generic(self, operation: Operation) -> list[Type]:
        self.expect(b"(")
        operation.operands = self.listed(self._value, b")")
        if self.accept(b"<{"):
            operation.attributes = self.dictionary()
            self.expect(b">")
        if self.accept(b"("):
            operation.regions = self.listed(self._region, b")")
        operation.attributes |= self.optional_dictionary()
        self.expect(b":")
        return self.signature()[1]

    def _argument(self) -> tuple[str, Type, dict[str, Any]]:
        name = self._value()
        self.expect(b":")
        argument = name, self.type(), self.optional_dictionary()
        self._location()
        return argument

    def _result(self) -> tuple[Type, dict[str, Any]]:
        return self.type(), self.optional_dictionary()

    def _region(self, arguments: dict[str, Type] | None = None) -> Block:
        self.expect(b"{")
        block = Block(arguments or {})
        if self.match(_LABEL):
            if self.accept(b"("):
                block.arguments = {name: type for name, type, _ in self.listed(self._argument, b")")}
            self.expect(b":")
        with self.nested():
            while not self.accept(b"}"):
                block.operations.append(self._operation())
        return block

    def _custom(self, operation: Operation) -> list[Type]:
        name = operation.name = {"return": "func.return", "call": "func.call", "func": "func.func"}.get(
            operation.name, operation.name
        )
        if name in ("module", "builtin.module", "func.func"):
            self._symbol_with_body(operation)
            return []
        if name in ("tosa.cond_if", "tosa.while_loop"):
            return self._control_flow(operation)
        if name == "arith.constant" and self.sees(b"dense"):
            operation.attributes["value"], type = self.constant()
            return [type]
        if name == "func.call":
            self.expect(b"@")
            operation.attributes["callee"] = self.symbol()
            return self._generic(operation)
        if name not in _TERMINATORS and not name.startswith("tosa."):
            self.fail(f"{name} is not a TOSA op, and can be read only in the generic form")
        operation.operands = self.listed(self._value) if self.sees(b"%") else []
        if name in _TERMINATORS:
            if operation.operands:
                self.expect(b":")
                self.listed(self.type)
            return []
        while clause := self.match(_CLAUSE):
            end = b")" if self.accept(b"(") else b">" * self.accept(b"<")
            operation.attributes[clause] = self.attribute()
            self.expect(end)
        operation.attributes |= self.optional_dictionary()
        self.expect(b":")
        return self.signature()[1]

    def _symbol_with_body(self, operation: Operation) -> None:
        attributes, arguments = operation.attributes, []
        attributes["sym_visibility"] = self.match(_VISIBILITY)
        attributes["sym_name"] = self.symbol() if self.accept(b"@") else None
        if operation.name == "func.func":
            self.expect(b"(")
            arguments = self.listed(self._argument, b")")
            attributes["arg_attrs"] = [found for _, _, found in arguments]
            if self.accept(b"->"):
                results = self.listed(self._result, b")") if self.accept(b"(") else [(self.type(), {})]
                attributes["res_attrs"] = [found for _, found in results]
        if self.accept(b"attributes"):
            self.optional_dictionary()
        operation.regions = [self._region({name: type for name, type, _ in arguments})]

    def _control_flow(self, operation: Operation) -> list[Type]:
        def binding() -> tuple[str, str]:
            name = self._value()
            self.expect(b"=")
            return name, self._value()

        is_loop = operation.name == "tosa.while_loop"
        operation.operands = [] if is_loop else [self._value()]
        bindings = dict(self.listed(binding, b")")) if self.accept(b"(") else {}
        operation.operands += bindings.values()
        taken: list[Type] = []
        if self.accept(b":"):
            if not is_loop:
                self.type()
            taken = self.types() if self.sees(b"(") else []
        given = self.types() if self.accept(b"->") else []
        operation.regions = [self._region(dict(zip(bindings, taken, strict=False)))]
        self.expect(b"do" if is_loop else b"else")
        operation.regions.append(self._region())
        return given
