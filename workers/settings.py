"""Settings, read from LOWERDECK_* environment variables. docs/deployment.md lists them."""

from pathlib import Path

from pydantic import Field, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict


class Limits(BaseSettings):
    """What one conversion may use."""

    model_config = SettingsConfigDict(env_prefix="LOWERDECK_", env_ignore_empty=True)

    job_seconds: float = Field(1800, gt=0)
    job_memory_mb: int = Field(16384, gt=0)


class Settings(Limits):
    data_dir: Path = Field(Path("lowerdeck-data"), validate_default=True)
    broker_url: str | None = None  # Without it, the queue is a folder in data_dir.
    database_url: str | None = None  # Without it, SQLite in data_dir.
    workers: int = Field(1, ge=0)
    lease_seconds: float = Field(30, gt=0)
    max_attempts: int = Field(3, ge=1)

    @field_validator("data_dir")
    @classmethod
    def _absolute(cls, folder: Path) -> Path:
        return folder.expanduser().resolve()

    def folder(self, name: str) -> Path:
        path = self.data_dir / name
        path.mkdir(parents=True, exist_ok=True)
        return path
