"""The interface through which `explain` sees a conversion. The pipeline implements it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

from converters.engines.bundle import Bundle
from converters.engines.reference import Arrays
from converters.importers.decoder import Decoder
from converters.importers.source import LayeredSource, Source
from converters.ir import Graph, Module, StaticShape
from converters.targets.compiler import Compiler
from converters.targets.recorder import Recorder

if TYPE_CHECKING:
    from converters.verify.checker import Verdict
    from converters.verify.scenario import Check, Scenario


class Attempt(Protocol):
    """A conversion that has ended, of the whole model or of a part."""

    upload: Source
    source: Source
    compiler: Compiler[Any]
    recorder: Recorder
    decoder: Decoder | None
    module: Module | None
    for_target: Module | None
    verdict: "Verdict | None"

    @property
    def bundle(self) -> Bundle: ...

    @property
    def layered_source(self) -> LayeredSource | None: ...

    @property
    def options_for_parts(self) -> dict[str, Any]: ...

    def options_for_shapes(self, shapes: Mapping[str, StaticShape]) -> dict[str, Any]: ...

    def check(self, bundle: Bundle) -> "Check": ...

    def scenario(self, check: "Check") -> "Scenario": ...

    def of_part(
        self, part: Source, inputs: Arrays | None, edit: Callable[[Graph], Graph] | None = None, **changes: Any
    ) -> AbstractContextManager["Attempt"]: ...


def worst_sample(attempt: Attempt) -> Arrays | None:
    """Returns the sample on which the check failed, or else its first."""
    return attempt.verdict.calls[-1].sample if attempt.verdict and attempt.verdict.calls else None
