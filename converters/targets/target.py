"""What is known about a target before its backend is loaded."""

from __future__ import annotations

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from converters.options import Options, parse_options

if TYPE_CHECKING:
    from converters.targets.backend import Backend


@dataclass(frozen=True)
class Target:
    name: str
    description: str
    artifacts: tuple[str, ...]
    verified_on: str
    options: type[Options]
    backend_class: str  # As "module:name", imported on first use. It is called with the options.

    def parse_options(self, given: Mapping[str, Any]) -> Options:
        return parse_options(self.options, given)

    def backend(self, options: Options) -> Backend[Any]:
        backend: Backend[Any] = pkgutil.resolve_name(self.backend_class)(options)
        return backend
