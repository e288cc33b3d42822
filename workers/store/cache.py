"""The cache is the job table: a repeated request gets a copy of an earlier job's result, from the same owner."""

import functools
import hashlib
import json
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from sqlalchemy import insert, literal, select
from sqlalchemy.orm import Session

import converters
from converters.diagnostics import Code, ConversionError
from converters.report import Report
from converters.targets import TARGETS
from workers.store.tables import Job, JobArtifact, now

_ENGINES = "numpy", "onnx", "onnxruntime", "jaxlib", "tosa-tools", "ziglang"

# These refusals depend only on the model and the options, and not on a machine, a limit or chance.
_LASTING_REFUSALS = {
    *(Code.EMPTY_FILE, Code.GIT_LFS_POINTER, Code.UNSUPPORTED_FORMAT, Code.TRUNCATED_MODEL, Code.SYNTAX_ERROR),
    *(Code.UNSAFE_ARCHIVE, Code.AMBIGUOUS_ARCHIVE, Code.MISSING_EXTERNAL_DATA, Code.UNSAFE_EXTERNAL_DATA),
    *(Code.UNSUPPORTED_OPSET, Code.UNSUPPORTED_OPERATOR, Code.UNSUPPORTED_TYPE, Code.DYNAMIC_OPERAND),
    *(Code.UNBOUND_DIMENSION, Code.INVALID_SCALE, Code.NEEDS_FLOAT, Code.NOT_LEGALIZABLE),
}


@functools.cache
def converter_fingerprint() -> str:
    """Hashes the converter's files and its engines' versions, so that any fix invalidates the cache."""
    root, digest = Path(converters.__file__).parent, hashlib.sha256()
    for path in sorted(root.rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts:
            digest.update(f"{path.relative_to(root)}\0".encode() + path.read_bytes())
    for package in _ENGINES:
        with suppress(PackageNotFoundError):
            digest.update(version(package).encode())
    return digest.hexdigest()


def key_of(job: Job) -> str:
    options = job.options
    if job.target in TARGETS:
        with suppress(ConversionError):  # Parsing makes an explicit default equal to an omitted one.
            options = TARGETS[job.target].parse_options(options).model_dump(mode="json")
    request = [job.model_sha256, job.inputs_sha256, job.target, options, converter_fingerprint()]
    return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()


def is_repeatable(report: Report) -> bool:
    if report.status == "succeeded":
        return True
    return bool(report.errors) and all(found.code in _LASTING_REFUSALS for found in report.errors)


def find(session: Session, job: Job) -> Job | None:
    """Returns the job whose result `job` can reuse. Its row stays locked, so its blobs last until they are copied."""
    if not job.use_cache:
        return None
    query = select(Job).filter_by(cache_key=key_of(job), owner=job.owner).order_by(Job.created_at.desc()).limit(1)
    return session.scalars(query.with_for_update(read=True)).first()


def result_of(earlier: Job) -> dict[str, Any]:
    copied = {name: getattr(earlier, name) for name in ("status", "report", "verification", "stages", "cache_key")}
    return copied | {"cached": True, "started_at": now(), "finished_at": now()}


def copy_artifacts(session: Session, earlier: Job, job: Job) -> None:
    columns = JobArtifact.name, JobArtifact.bytes, JobArtifact.sha256
    rows = select(literal(job.id), *columns).where(JobArtifact.job_id == earlier.id)
    session.execute(insert(JobArtifact).from_select([JobArtifact.job_id, *columns], rows))
