"""What the service keeps: the job table and the blobs."""

from dataclasses import dataclass
from typing import Self

from workers.settings import Settings
from workers.store.blobs import Blobs
from workers.store.database import open_database
from workers.store.jobs import Jobs


@dataclass(frozen=True)
class Store:
    jobs: Jobs
    blobs: Blobs

    @classmethod
    def open(cls, settings: Settings) -> Self:
        return cls(Jobs(open_database(settings)), Blobs(settings.folder("blobs")))

    def delete_job(self, job_id: str) -> None:
        self.blobs.discard(self.jobs.delete(job_id), in_use=self.jobs.uses_blob)
