"""Splits MLIR text into tokens, and tracks their lines and columns."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn, TypeVar

Item = TypeVar("Item")

_SPACE = re.compile(rb"(?:\s+|//[^\n]*)*+")
_STRING = re.compile(rb'"((?:[^"\\\n]+|\\.)*+)"')
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2}|.)")
_BRACKET = re.compile(rb'->|[<>()\[\]{}"]')
_DEEPEST = 100

NAME = re.compile(rb"[A-Za-z_][\w$.]*")


class MlirSyntaxError(ValueError):
    pass


class Scanner:
    def __init__(self, text: bytes) -> None:
        self.text, self.at = text, 0
        self._depth = 0
        self._counted = (0, 1, 0)  # The last offset looked up, its line number, and that line's start.

    def skip_space(self) -> None:
        found = _SPACE.match(self.text, self.at)
        self.at = found.end() if found else self.at

    def place(self) -> str:
        self.skip_space()
        offset, line, start = self._counted if self._counted[0] <= self.at else (0, 1, 0)
        if added := self.text.count(b"\n", offset, self.at):
            line, start = line + added, self.text.rindex(b"\n", offset, self.at) + 1
        self._counted = self.at, line, start
        return f"line {line}, column {self.at - start + 1}"

    def fail(self, problem: str) -> NoReturn:
        raise MlirSyntaxError(f"{self.place()}: {problem}")

    def expected(self, what: str) -> NoReturn:
        self.skip_space()
        found = self.text[self.at : self.at + 20].split(b"\n")[0].decode(errors="replace")
        self.fail(f"expected {what}, but " + (f"found `{found}`" if found else "the file ends"))

    def sees(self, *literals: bytes) -> bool:
        self.skip_space()
        return self.text.startswith(literals, self.at)

    def accept(self, literal: bytes) -> bool:
        if found := self.sees(literal):
            self.at += len(literal)
        return found

    def expect(self, literal: bytes) -> None:
        if not self.accept(literal):
            self.expected(f"`{literal.decode()}`")

    def match(self, pattern: re.Pattern[bytes]) -> str | None:
        self.skip_space()
        if not (found := pattern.match(self.text, self.at)):
            return None
        self.at = found.end()
        return found[0].decode(errors="replace")

    def token(self, pattern: re.Pattern[bytes], what: str) -> str:
        return self.match(pattern) or self.expected(what)

    def raw_string(self) -> bytes:
        self.skip_space()
        # Weights take this fast path.
        if self.text.startswith(b'"0x', self.at) and (end := self.text.find(b'"', self.at + 1)) > 0:
            start, self.at = self.at + 1, end + 1
            return self.text[start:end]
        found = _STRING.match(self.text, self.at) or self.expected("a string")
        self.at = found.end()
        return found[1]

    def string(self) -> str:
        def unescaped(escape: re.Match[bytes]) -> bytes:
            return bytes.fromhex(escape[1].decode()) if len(escape[1]) == 2 else escape[1].translate(_CONTROLS)

        return _ESCAPE.sub(unescaped, self.raw_string()).decode(errors="replace")

    def bracketed(self) -> str:
        """Returns the text between the bracket at this position and its matching one."""
        start, depth = self.at + 1, 0
        while found := _BRACKET.search(self.text, self.at):
            self.at = found.start()
            if found[0] == b'"':
                self.raw_string()
                continue
            self.at = found.end()
            depth += 0 if found[0] == b"->" else 1 if found[0] in b"<([{" else -1
            if depth == 0:
                return self.text[start : self.at - 1].decode(errors="replace")
        self.at = start - 1
        raise MlirSyntaxError(f"{self.place()}: this bracket is never closed")

    def listed(self, item: Callable[[], Item], end: bytes | None = None) -> list[Item]:
        """Parses comma-separated items. The list may be empty only if it has an `end`."""
        with self.nested():
            items = [] if end and self.sees(end) else [item()]
            while items and self.accept(b","):
                items.append(item())
        if end:
            self.expect(end)
        return items

    @contextmanager
    def nested(self) -> Iterator[None]:
        self._depth += 1
        if self._depth > _DEEPEST:
            self.fail(f"it nests more than {_DEEPEST} deep")
        yield
        self._depth -= 1


_CONTROLS = bytes.maketrans(b"nt", b"\n\t")
