"""Settings, read from LOWERDECK_* environment variables. docs/deployment.md lists them."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from converters.limits import ModelLimits
from converters.options import suggestion
from converters.targets import TARGETS


def _split(given: Any) -> Any:
    return " ".join([given] if isinstance(given, str) else given).replace(",", " ").split()


Names = Annotated[list[str], NoDecode, BeforeValidator(_split)]


class Limits(BaseSettings, ModelLimits):
    """The time, memory and model size that one conversion may use."""

    model_config = SettingsConfigDict(env_prefix="LOWERDECK_", env_ignore_empty=True)

    job_seconds: float = Field(1800, gt=0)
    job_memory_mb: int = Field(16384, gt=0)


class Settings(Limits):
    data_dir: Path = Field(Path("lowerdeck-data"), validate_default=True)
    broker_url: str | None = None  # The default queue is a folder in data_dir.
    database_url: str | None = None  # The default is SQLite in data_dir.
    blob_url: str | None = None  # The default is a folder in data_dir.
    s3_endpoint_url: str | None = None

    workers: int = Field(1, ge=0)
    targets: Names = list(TARGETS)
    pass_environment: Names = []
    confine_jobs: bool = True
    allow_confinement_gaps: bool = False
    tool_paths: Names = []
    lease_seconds: float = Field(30, gt=0)
    max_attempts: int = Field(3, ge=1)
    drain_seconds: float = Field(60, ge=0)
    min_free_mb: int = Field(64, ge=0)
    retention_days: float | None = Field(None, gt=0, le=36500)

    max_upload_mb: int = Field(32768, gt=0)
    max_batch_jobs: int = Field(10_000, gt=0)
    max_queued_jobs: int = Field(50_000, gt=0)

    require_keys: bool = False
    allow_no_keys: bool = False
    allowed_hosts: Names = []
    root_path: str = ""
    log_format: Literal["auto", "json", "text"] = "auto"

    @field_validator("data_dir")
    @classmethod
    def _absolute(cls, folder: Path) -> Path:
        return folder.expanduser().resolve()

    @field_validator("blob_url")
    @classmethod
    def _folder_or_bucket(cls, url: str | None) -> str | None:
        if url and not url.startswith(("/", "s3://")):
            raise ValueError("give an absolute path, or s3://BUCKET/PREFIX")
        return url

    @field_validator("root_path")
    @classmethod
    def _url_prefix(cls, prefix: str) -> str:
        """Returns "" or a path like /a/b. It goes into headers and HTML, so it may hold nothing that needs escaping."""
        parts = [part for part in prefix.split("/") if part]
        if not all(re.fullmatch(r"[A-Za-z0-9._~@-]+", part) and part.strip(".") for part in parts):
            raise ValueError("give only the path of the URL, such as /lowerdeck, in letters, digits and . _ ~ @ -")
        return "".join(f"/{part}" for part in parts)

    @field_validator("targets")
    @classmethod
    def _known(cls, names: list[str]) -> list[str]:
        if unknown := [name for name in names if name not in TARGETS]:
            raise ValueError(f'there is no target "{unknown[0]}". {suggestion(unknown[0], TARGETS)}')
        return list(dict.fromkeys(names)) or list(TARGETS)

    def folder(self, name: str) -> Path:
        path = self.data_dir / name
        path.mkdir(parents=True, exist_ok=True)
        return path
