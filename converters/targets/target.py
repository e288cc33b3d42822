"""Describes a target without loading its compiler."""

from __future__ import annotations

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from converters.options import Options, parse_options

if TYPE_CHECKING:
    from converters.targets.compiler import Compiler


@dataclass(frozen=True)
class Target:
    name: str
    description: str
    verified_on: str
    options: type[Options]
    compiler_class: str  # As "module:name", imported on first use. It is called with the options.

    @property
    def artifacts(self) -> list[str]:
        return self.options().artifact_names()

    def parse_options(self, given: Mapping[str, Any]) -> Options:
        return parse_options(self.options, given)

    def compiler(self, options: Options) -> Compiler[Any]:
        compiler: Compiler[Any] = pkgutil.resolve_name(self.compiler_class)(options)
        return compiler
