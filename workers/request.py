"""The request that a job's process receives."""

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
    """The paths that a job may access besides the tools."""

    readable: list[Path]
    writable: list[Path]
    private: list[Path]  # A folder that contains one of these stays unreadable, even if it is on a search path.


class Request(BaseModel):
    kind: JobKind = JobKind.CONVERSION
    model: Path
    target: str
    out: Path
    options: dict[str, Any]
    inputs: Path | None = None
    bundle: Path | None = None  # The bundle that a verification checks.
    device: str | None = None  # The user's device to verify on.
    device_libraries: list[str] = []  # Folders on that device.
    references: Path | None = None  # See `workers.references`.
    keeps_pictures: bool = False  # A job of the service does, for its page.
    tool_cache: Path | None = None  # Compilers use this folder between jobs, instead of the user's cache.
    confinement: Confinement | None = None
    scratch: Path = Path()
    limits: ModelLimits = ModelLimits()
