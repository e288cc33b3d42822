"""The bodies of the API's responses."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from converters.report import Artifact, Report
from converters.support import OperatorSupport
from workers.store.tables import Status


class Job(BaseModel):
    model_config = ConfigDict(from_attributes=True, protected_namespaces=())

    id: str
    target: str
    status: Status
    options: dict[str, Any]
    model_name: str = Field(description="The name of the uploaded file.")
    model_sha256: str
    stages: list[str] = Field(description="The stages started so far.")
    attempts: int
    created_at: datetime
    started_at: datetime | None = None
    finished_at: datetime | None = None
    report: Report | None = Field(None, description="Present once the job has ended.")


class JobList(BaseModel):
    jobs: list[Job]
    next: str | None = Field(description="Pass it as `after` for the next page. Null on the last one.")


class ArtifactLink(Artifact):
    url: str


class ArtifactList(BaseModel):
    artifacts: list[ArtifactLink]


class TargetInfo(BaseModel):
    name: str
    description: str
    artifacts: list[str]
    verified_on: str
    options: dict[str, Any] = Field(description="The JSON Schema of the target's options.")


class TargetList(BaseModel):
    targets: list[TargetInfo]


class OperatorList(BaseModel):
    target: str
    ops: list[OperatorSupport]


class Health(BaseModel):
    status: Literal["ok"] = "ok"
    version: str
