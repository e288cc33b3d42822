"""Options of both targets that emit C."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from converters.formats.artifacts import BENCHMARK, BUILD_FILE, C_HEADER, C_SOURCE, FOR_GENERATING, SAMPLE, WEIGHTS
from converters.formats.prefix import DEFAULT_PREFIX
from converters.options import Options, Scope

# Prefixes that are valid C, but clash with a CMake target or a C++ keyword.
_RESERVED = {
    *("all", "benchmark", "clean", "dl", "help", "install", "m", "package", "preinstall", "test"),
    *("and", "bool", "catch", "class", "concept", "delete", "explicit", "export", "false", "friend", "mutable"),
    *("namespace", "new", "not", "operator", "or", "private", "protected", "public", "requires", "std", "template"),
    *("this", "throw", "true", "try", "typename", "using", "virtual", "xor"),
}


def _not_reserved(prefix: str) -> str:
    if prefix in _RESERVED:
        raise ValueError(f'"{prefix}" is reserved in CMake or C++')
    return prefix


Prefix = Annotated[
    str,
    Field(
        pattern=r"^[A-Za-z][A-Za-z0-9_]{0,39}$",
        description="The prefix of the C interface's names, and the CMake target. Each model in an app needs its own.",
    ),
    AfterValidator(_not_reserved),
]


class COptions(Options):
    prefix: Annotated[Prefix, Scope.WHOLE_MODEL | Scope.NEEDS_C] = DEFAULT_PREFIX
    sample_data: Annotated[Literal["seeded", "own"], Scope.WHOLE_MODEL | Scope.NEEDS_C] = Field(
        "seeded", description="`own` puts your first sample into sample.bin, for the benchmark on a device."
    )

    @property
    def delivers_own_sample(self) -> bool:
        return self.sample_data == "own"

    def artifact_names(self) -> list[str]:
        return [C_SOURCE, C_HEADER, WEIGHTS, BUILD_FILE, BENCHMARK, SAMPLE, *(FOR_GENERATING if self.llm else [])]
