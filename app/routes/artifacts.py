from fastapi import Request, Response
from fastapi.responses import PlainTextResponse

from app import schemas
from app.access import CallerDependency, guarded_router
from app.bundle import Entry
from app.downloads import download_responses, file_download, zip_download
from app.operations import jobs
from app.problems import ProblemError, documented
from app.routes.jobs import NO_JOB
from app.routes.parameters import url_of

router = guarded_router("/v1/jobs/{id}", "Artifacts")

_NOT_ENDED = documented({409: "`job_not_ended`"})


@router.get(
    "/artifacts", summary="List a job's files", description="The list is empty until the job ends.", responses=NO_JOB
)
def list_artifacts(caller: CallerDependency, request: Request, id: str) -> schemas.ArtifactList:
    base = url_of(request, f"/v1/jobs/{id}/artifacts")
    found = jobs.in_bundle(caller.store.jobs.artifacts(jobs.find(caller, id).id))
    return schemas.ArtifactList(
        artifacts=[schemas.ArtifactLink(**one.model_dump(), url=f"{base}/{one.name}") for one in found]
    )


@router.get(
    "/artifacts/{name:path}",
    summary="Download one file",
    response_class=Response,
    responses=download_responses("application/octet-stream", "application/json", "text/plain")
    | documented({404: "`job_not_found` or `artifact_not_found`"})
    | _NOT_ENDED,
)
def get_artifact(caller: CallerDependency, request: Request, id: str, name: str) -> Response:
    artifacts = {artifact.name: artifact for artifact in jobs.artifacts(caller, id)}
    if name not in artifacts:
        raise ProblemError(404, "artifact_not_found", f"The job has no such file. It has: {', '.join(artifacts)}.")
    return file_download(request, caller.store.blobs.backend, artifacts[name])


@router.get(
    "/stages/{name}/diff",
    summary="Show what a stage changed in the IR",
    response_class=PlainTextResponse,
    responses=documented({404: "`job_not_found` or `stage_not_found`"}) | _NOT_ENDED,
)
def get_stage_diff(caller: CallerDependency, id: str, name: str) -> Response:
    return PlainTextResponse(jobs.stage_diff(caller, id, name), headers={"X-Content-Type-Options": "nosniff"})


@router.get(
    "/bundle.zip",
    summary="Download all of a job's files",
    response_class=Response,
    responses=download_responses("application/zip") | NO_JOB | _NOT_ENDED,
)
def get_bundle(caller: CallerDependency, request: Request, id: str) -> Response:
    entries = [
        Entry.of_blob(caller.store.blobs.backend, artifact) for artifact in jobs.in_bundle(jobs.artifacts(caller, id))
    ]
    return zip_download(request, f"{id}.zip", entries)
