from pathlib import PurePosixPath

from fastapi import APIRouter, Request
from fastapi.responses import FileResponse, StreamingResponse

from app import schemas
from app.bundle import zip_stream
from app.problems import ProblemError, documented
from app.routes.jobs import NO_JOB
from app.service import ServiceDependency

router = APIRouter(
    prefix="/v1/jobs/{id}", tags=["Artifacts"], responses=documented({**NO_JOB, 422: "`invalid_request`"})
)

_NOT_ENDED = {409: "`job_not_ended`"}
_MEDIA_TYPES = {".json": "application/json", ".txt": "text/plain; charset=utf-8"}


@router.get("/artifacts", summary="List a job's files", description="The list is empty until the job ends.")
def list_artifacts(service: ServiceDependency, request: Request, id: str) -> schemas.ArtifactList:
    base = f"{request.scope.get('root_path', '')}/v1/jobs/{id}/artifacts"
    found = service.store.jobs.artifacts(service.job(id).id)
    return schemas.ArtifactList(
        artifacts=[schemas.ArtifactLink(**one.model_dump(), url=f"{base}/{one.name}") for one in found]
    )


@router.get(
    "/artifacts/{name:path}",
    summary="Download one file",
    response_class=FileResponse,
    responses={
        200: {"content": {"application/octet-stream": {}, "application/json": {}, "text/plain": {}}},
        **documented({404: "`job_not_found` or `artifact_not_found`", **_NOT_ENDED}),
    },
)
def get_artifact(service: ServiceDependency, id: str, name: str) -> FileResponse:
    artifacts = {artifact.name: artifact for artifact in service.artifacts(id)}
    if name not in artifacts:
        raise ProblemError(404, "artifact_not_found", f"The job has no such file. It has: {', '.join(artifacts)}.")
    path, digest = PurePosixPath(name), artifacts[name].sha256
    return FileResponse(
        service.store.blobs.path(digest),
        filename=path.name,
        media_type=_MEDIA_TYPES.get(path.suffix, "application/octet-stream"),
        headers={"ETag": f'"{digest}"', "X-Content-Type-Options": "nosniff"},
    )


@router.get(
    "/bundle.zip",
    summary="Download all of a job's files",
    response_class=StreamingResponse,
    responses={200: {"content": {"application/zip": {}}}, **documented(_NOT_ENDED)},
)
def get_bundle(service: ServiceDependency, id: str) -> StreamingResponse:
    files = [(artifact.name, service.store.blobs.path(artifact.sha256)) for artifact in service.artifacts(id)]
    headers = {"Content-Disposition": f'attachment; filename="{id}.zip"'}
    return StreamingResponse(zip_stream(files), media_type="application/zip", headers=headers)
