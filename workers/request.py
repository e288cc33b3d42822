"""What a job's process is asked to do."""

from enum import StrEnum
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from converters.limits import ModelLimits

CHECKPOINT_NAME = "progress.json"


class JobKind(StrEnum):
    CONVERSION = "conversion"
    INSPECTION = "inspection"  # Describes a stored model. It has no target.
    VERIFICATION = "verification"  # Checks an existing bundle. Only the command line has it.


class Confinement(BaseModel):
    """What a job may touch besides the tools."""

    readable: list[Path]
    writable: list[Path]
    private: list[Path]  # A folder that holds one of these is no tool, even if it is on a search path.


class Request(BaseModel):
    kind: JobKind = JobKind.CONVERSION
    model: Path
    target: str
    out: Path
    options: dict[str, Any]
    inputs: Path | None = None
    bundle: Path | None = None  # For a verification.
    device: str | None = None  # The user's own, to verify on.
    references: Path | None = None  # See `workers.references`.
    tool_cache: Path | None = None  # For what compilers keep between jobs, in the place of the user's cache.
    confinement: Confinement | None = None
    scratch: Path = Path()
    limits: ModelLimits = ModelLimits()
