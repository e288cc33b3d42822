"""Runs a batch on a server. Every step can be repeated, so an interrupted run resumes where it stopped."""

import hashlib
import json
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from app.batch_folders import job_folders
from app.batch_request import BatchModel, BatchRequest, options_for
from app.client.connection import Connection
from app.client.manifest import BatchManifest, ListedModel
from app.client.packing import member_option, packed_inputs, packed_model
from app.client.progress import Progress
from converters.delivery.bundle_folder import FAILED, BundleFolder
from converters.manifest import Artifact
from converters.report import Report, inside

_STATE_NAME = ".lowerdeck-batch.json"


@dataclass(frozen=True)
class Outcome:
    model: str
    target: str
    option_set: str
    folder: str
    cached: bool
    report: Report


def _stored(server: Connection, kind: str, name: str, packing: AbstractContextManager[Path]) -> str:
    route = "v1/models" if kind == "model" else "v1/inputs"
    with packing as upload:
        digest = Artifact.of(upload.parent, upload.name).sha256
        if not server.has(f"{route}/{digest}", describe=False):
            return str(server.call("POST", route, {kind: (name, upload)}, params={"describe": False})["id"])
    return digest


class PlannedJob(NamedTuple):
    model: ListedModel
    target: str
    option_set: str
    options: dict[str, Any]
    folder: str


def planned_jobs(manifest: BatchManifest, models: Sequence[ListedModel]) -> Iterator[PlannedJob]:
    folder_of = job_folders([model.name for model in models], list(manifest.option_sets))
    for (number, model), target, name in product(
        enumerate(models), dict.fromkeys(manifest.targets), manifest.option_sets
    ):
        options = options_for(target, manifest.options, manifest.option_sets[name], model.options)
        yield PlannedJob(model, target, name, options, folder_of(number, target, name))


def require_room(manifest: BatchManifest, models: Sequence[ListedModel], out: Path) -> None:
    """Raises FileConflict if a file is in the way of any job's results."""
    for job in planned_jobs(manifest, models):
        BundleFolder(out / job.folder, job.model.path, job.model.inputs).require_room_for(job.target, job.options)


def upload(
    server: Connection, manifest: BatchManifest, models: Sequence[ListedModel], progress: Progress
) -> BatchRequest:
    option_sets = {
        name: {target: options_for(target, manifest.options, options) for target in manifest.targets}
        for name, options in manifest.option_sets.items()
    }
    listed: list[BatchModel | str] = []
    for done, model in enumerate(models):
        progress("Uploading", done, len(models))
        inputs_id = model.inputs and _stored(server, "inputs", model.inputs.name, packed_inputs(model.inputs))
        used = [options_for(*pair, model.options) for by_target in option_sets.values() for pair in by_target.items()]
        digest = _stored(server, "model", model.path.name, packed_model(model.path, model.inputs, used))
        options = model.options | member_option(model.path, used)
        listed.append(BatchModel(id=digest, name=model.name, inputs_id=inputs_id, options=options))
    progress("Uploading", len(models), len(models))
    return BatchRequest(name=manifest.name, models=listed, targets=manifest.targets, option_sets=option_sets)


def start(server: Connection, request: BatchRequest, out: Path) -> str:
    """Starts a batch and returns its id. An interrupted run of the same request gets its earlier batch back."""
    body = request.model_dump(mode="json")
    state = {"request": hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest(), "key": uuid.uuid4().hex}
    with suppress(OSError, ValueError, KeyError, TypeError):
        if (earlier := json.loads((out / _STATE_NAME).read_bytes()))["request"] == state["request"]:
            state["key"] = str(earlier["key"])
    (out / _STATE_NAME).write_text(json.dumps(state))  # Saved first, because the answer may never arrive.
    return str(server.call("POST", "v1/batches", json=body, headers={"Idempotency-Key": state["key"]})["id"])


def forget(out: Path) -> None:
    (out / _STATE_NAME).unlink(missing_ok=True)


def wait(server: Connection, batch_id: str, progress: Progress) -> int:
    while True:
        batch = server.call("GET", f"v1/batches/{batch_id}", params={"wait": 1})
        left = batch["counts"]["queued"] + batch["counts"]["running"]
        progress("Converting", batch["total"] - left, batch["total"])
        if not left:
            return int(batch["total"])


def _jobs(server: Connection, batch_id: str) -> Iterator[dict[str, Any]]:
    query: dict[str, Any] = {"batch_id": batch_id, "limit": 100}
    while True:
        page = server.call("GET", "v1/jobs", params=query)
        yield from page["jobs"]
        if page["next"] is None:
            return
        query["after"] = page["next"]


def _downloaded(server: Connection, job_id: str, report: Report, staging: Path) -> Report:
    server.download(job_id, report, staging)
    return report


def download(server: Connection, batch_id: str, total: int, out: Path, progress: Progress) -> list[Outcome]:
    outcomes: list[Outcome] = []
    for job in _jobs(server, batch_id):
        report, folder = Report.model_validate(job["report"]), inside(out, job["folder"])
        if (bundle := BundleFolder(folder)).holds(report):
            delivered = folder
        else:
            delivered = bundle.deliver(partial(_downloaded, server, job["id"], report))[1]
        name = job["folder"] if delivered == folder else f"{job['folder']}/{FAILED}"
        outcomes.append(Outcome(job["model_name"], job["target"], job["option_set"], name, job["cached"], report))
        progress("Downloading", len(outcomes), total)
    return sorted(outcomes, key=lambda outcome: outcome.folder)
