"""The bodies of the API's responses."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, AliasChoices, BaseModel, ConfigDict, Field

from app.results.variants import Variant
from converters.diagnostics import Diagnostic
from converters.manifest import Artifact
from converters.pipeline.description import Description
from converters.report import Report, Verification
from converters.targets.released import with_cost
from converters.targets.support import OperatorSupport
from workers.store.tables import Status


class Job(BaseModel):
    model_config = ConfigDict(from_attributes=True, protected_namespaces=())

    id: str
    target: str
    status: Status
    options: dict[str, Any]
    model_name: str = Field(description="The name of the uploaded file.")
    model_sha256: str
    inputs_sha256: str | None = None
    inputs_name: str | None = Field(None, description="The name of the file with the sample inputs.")
    stages: list[str] = Field(description="The stages started so far.")
    attempts: int
    created_at: datetime
    started_at: datetime | None = None
    finished_at: datetime | None = None
    report: Annotated[Report, AfterValidator(with_cost)] | None = Field(
        None, description="The report, or null until the job has ended."
    )
    verification: str | None = Field(None, description="The report's `verification.status`, once the job has ended.")
    cached: bool = Field(False, description="True if the result was copied from an earlier job.")
    batch_id: str | None = None
    option_set: str | None = Field(None, description="The name of the job's option set, if it is in a batch.")
    folder: str | None = Field(None, description="The job's folder in its batch's archive.")
    retry: int = Field(0, description="1 for the first retry of a batch's job, 2 for the second, and so on.")
    superseded: bool = Field(False, description="True if a retry has replaced the job in its batch.")

    @classmethod
    def without_report(cls, row: object) -> Self:
        return cls(**{name: getattr(row, name) for name in cls.model_fields if name != "report"})


class Paged(BaseModel):
    previous: str | None = Field(description="The value of `before` for the newer page, or null on the first page.")
    next: str | None = Field(description="The value of `after` for the older page, or null on the last page.")


class JobList(Paged):
    jobs: list[Job]
    batch_names: dict[str, str] = Field(description="The names of these jobs' batches, by id.")


class NewDeviceCheck(BaseModel):
    verification: Verification = Field(description="The `verification` in the report of `lowerdeck verify --device`.")
    files: dict[str, str] = Field(description="The SHA-256 of each artifact that ran on the device, by name.")


class DeviceCheck(BaseModel):
    """A result from a device, as the job's owner sent it. The service did not observe the run."""

    model_config = ConfigDict(from_attributes=True)

    device: str
    checked_at: datetime
    verification: Verification


class DeviceCheckList(BaseModel):
    checks: list[DeviceCheck]


class StoredFile(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    id: str = Field(validation_alias=AliasChoices("id", "sha256"), description="The SHA-256 of the file.")
    name: str
    bytes: int
    created_at: datetime


class JobFiles(BaseModel):
    model: StoredFile
    inputs: StoredFile | None = None


class Model(StoredFile):
    status: Literal["stored", "inspecting", "ready", "unreadable"] = Field(
        "stored", description="The state of the inspection. It is `stored` only with `describe=false`."
    )
    description: Description | None = Field(None, description="The inspection's findings, if the status is `ready`.")
    diagnostics: list[Diagnostic] = Field([], description="The errors, if the status is `unreadable`.")


class ModelList(Paged):
    models: list[StoredFile]


class Counts(BaseModel):
    queued: int = 0
    running: int = 0
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0


class Batch(BaseModel):
    id: str
    name: str
    status: Status = Field(description="An ended batch is `cancelled` if any job was, else `failed` if any job failed.")
    total: int
    counts: Counts
    deleted: Counts = Field(Counts(), description="The deleted jobs, which still count for `status`.")
    created_at: datetime


class BatchList(Paged):
    batches: list[Batch]


class ShownVariant(Variant):
    accuracy: str = Field(description="The most telling of the figures, in words.")


class ModelSummary(BaseModel):
    name: str
    variants: list[ShownVariant] = Field(description="Failures first, and then by cost within each unit.")
    plot: str | None = Field(description="Accuracy against cost as SVG, if at least two variants are verified.")


class BatchSummary(BaseModel):
    models: list[ModelSummary]
    is_complete: bool = Field(description="False if the batch has too many jobs, so that only the newest are here.")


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


class Key(BaseModel):
    name: str | None = Field(description="The key's name, or null if the service has no keys.")


class Health(BaseModel):
    status: Literal["ok"] = "ok"
    version: str


class Readiness(Health):
    worker_slots: dict[str, int] = Field(description="How many jobs of each target can run at a time.")
