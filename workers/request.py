"""What a job's process is asked to do."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from converters.limits import ModelLimits

CHECKPOINT_NAME = "progress.json"
INSPECT = "inspect"  # In a target's place: describe the model instead of converting it.


class Request(BaseModel):
    model: Path
    target: str
    out: Path
    options: dict[str, Any]
    inputs: Path | None = None
    references: Path | None = None  # See `workers.references`.
    scratch: Path = Path()
    limits: ModelLimits = ModelLimits()
