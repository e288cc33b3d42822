"""Runs a batch on this machine, one job at a time. A job that ended as it would again is not repeated."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import cache, partial
from pathlib import Path

from app.client.batch import Outcome, planned_jobs
from app.client.manifest import BatchManifest, ListedModel
from app.client.packing import input_files, model_files
from app.client.progress import Progress
from app.results.verdicts import Verdict, verdict_of
from converters.delivery.bundle_folder import FAILED, BundleFolder
from converters.manifest import Artifact
from converters.report import Report
from converters.version import build_digest
from workers.launcher import JobLauncher
from workers.request import Request
from workers.sandbox import convert_in_child
from workers.settings import Limits

_RECORD_NAME = ".lowerdeck-jobs.json"
_MAY_END_OTHERWISE = Verdict.ERROR, Verdict.NOT_VERIFIED  # A limit may have been raised, or an engine installed.


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def _file_digest(path: Path) -> str | None:
    with suppress(OSError):  # The job names a file that can't be read.
        return Artifact.of(path.parent, path.name).sha256
    return None


class LocalBatch:
    def __init__(self, out: Path, limits: Limits, uses_cache: bool, retries_failed: bool) -> None:
        self._out, self._limits, self._uses_cache, self._retries_failed = out, limits, uses_cache, retries_failed
        self._hash_of = cache(_file_digest)
        self._record: dict[str, str] = {}  # By folder, a digest of the request and of the report that it gave.
        with suppress(OSError, ValueError, TypeError):
            self._record = {**json.loads((out / _RECORD_NAME).read_bytes())}

    def _request_digest(self, model: ListedModel, target: str, options: Mapping[str, object]) -> str:
        sides = model_files(model.path, model.inputs, [options]), input_files(model.inputs) if model.inputs else {}
        files = [{name: self._hash_of(path) for name, path in side.items()} for side in sides]
        return _digest([build_digest(), self._limits.model_dump(), target, options, files])

    def _earlier(self, name: str, request: str) -> Report | None:
        with suppress(OSError, ValueError):
            report = Report.load(self._out / name)
            is_wanted = report.status == "succeeded" or not self._retries_failed
            is_same = self._record.get(name) == _digest([request, report.to_json()])
            if is_wanted and is_same and verdict_of(report) not in _MAY_END_OTHERWISE:
                return report if BundleFolder(self._out / name).holds(report) else None
        return None

    def _convert(self, launcher: JobLauncher, request: Request, staging: Path) -> Report:
        return convert_in_child(launcher, request.model_copy(update={"out": staging}), self._limits)

    def run(self, manifest: BatchManifest, models: Sequence[ListedModel], progress: Progress) -> list[Outcome]:
        jobs, outcomes = list(planned_jobs(manifest, models)), list[Outcome]()
        with closing(JobLauncher(os.environ, manifest.targets)) as launcher:
            for model, target, option_set, options, name in jobs:
                progress("Converting", len(outcomes), len(jobs))
                digest = self._request_digest(model, target, options)
                latest = f"{name}/{FAILED}" if (self._out / name / FAILED).is_dir() else name
                if cached := self._earlier(latest, digest) if self._uses_cache else None:
                    outcomes.append(Outcome(model.name, target, option_set, latest, True, cached))
                    continue
                request = Request(model=model.path, target=target, out=Path(), options=options, inputs=model.inputs)
                folder = BundleFolder(self._out / name, model.path, model.inputs)
                report, delivered = folder.deliver(partial(self._convert, launcher, request))
                latest = delivered.relative_to(self._out).as_posix()
                self._record[latest] = _digest([digest, report.to_json()])
                (self._out / _RECORD_NAME).write_text(json.dumps(self._record))
                outcomes.append(Outcome(model.name, target, option_set, latest, False, report))
        progress("Converting", len(jobs), len(jobs))
        return sorted(outcomes, key=lambda outcome: outcome.folder)
