from functools import partial
from typing import Annotated, Any

from fastapi import File, Query, Request, Response, UploadFile
from fastapi.concurrency import run_in_threadpool

from app import schemas
from app.access import Caller, CallerDependency, guarded_router
from app.operations import uploads
from app.problems import documented
from app.routes.parameters import (
    BAD_BODY,
    QUEUE_FULL,
    SAMPLES,
    Name,
    Paging,
    Wait,
    file_name,
    url_of,
)
from app.waiting import wait_for
from workers.store.tables import Upload, UploadKind

router = guarded_router("/v1", "Models")

_NO_MODEL = documented({404: "`model_not_found`"})
_NO_INPUTS = documented({404: "`inputs_not_found`"})
Describe = Annotated[bool, Query(description="False skips the inspection of the model.")]
ArchiveMember = Annotated[str | None, Query(description="The model to read, if an archive has several.")]


async def _described(caller: Caller, digest: str, options: dict[str, Any], wait: float) -> schemas.Model:
    read = partial(uploads.describe, caller, digest, options)
    return await wait_for(caller, read, lambda model: model.status != "inspecting", wait)


def _store(caller: Caller, kind: UploadKind, file: UploadFile, response: Response) -> Upload:
    upload, is_new = uploads.store(caller, kind, file_name(file), file.file)
    file.file.close()
    response.status_code = 201 if is_new else 200
    return upload


@router.post(
    "/models",
    status_code=201,
    summary="Store a model for later jobs",
    responses={200: {"model": schemas.Model, "description": "The model was stored already."}} | BAD_BODY | QUEUE_FULL,
)
async def create_model(
    caller: CallerDependency,
    request: Request,
    response: Response,
    model: Annotated[UploadFile, File(description="ONNX, TFLite, StableHLO or TOSA, alone or in a zip or a tar.")],
    wait: Wait = 0,
    describe: Describe = True,
    archive_member: ArchiveMember = None,
) -> schemas.Model:
    upload = await run_in_threadpool(_store, caller, UploadKind.MODEL, model, response)
    response.headers["Location"] = url_of(request, f"/v1/models/{upload.sha256}")
    if not describe:
        return schemas.Model.model_validate(upload)
    return await _described(caller, upload.sha256, uploads.inspection_options("", archive_member), wait)


@router.get("/models", summary="List stored models, newest first")
def list_models(caller: CallerDependency, paging: Paging, name: Name = None) -> schemas.ModelList:
    page = caller.store.uploads.page(caller.owner, UploadKind.MODEL, name, paging)
    models = [schemas.StoredFile.model_validate(upload) for upload in page.rows]
    return schemas.ModelList(models=models, previous=page.previous, next=page.next)


@router.get(
    "/models/{id}", summary="Describe a model, and why any target would refuse it", responses=_NO_MODEL | QUEUE_FULL
)
async def get_model(
    caller: CallerDependency,
    id: str,
    wait: Wait = 0,
    describe: Describe = True,
    archive_member: ArchiveMember = None,
    options: Annotated[str, Query(description="A JSON object with the sizes, cuts or fixed inputs to use.")] = "{}",
    retry: Annotated[bool, Query(description="Repeat an inspection that crashed or exceeded a limit.")] = False,
) -> schemas.Model:
    if not describe:
        return schemas.Model.model_validate(await run_in_threadpool(uploads.find, caller, UploadKind.MODEL, id))
    chosen = uploads.inspection_options(options, archive_member)
    if retry:
        await run_in_threadpool(uploads.describe, caller, id, chosen, retry=True)
    return await _described(caller, id, chosen, wait)


@router.delete("/models/{id}", status_code=204, summary="Delete a stored model; its jobs stay", responses=_NO_MODEL)
def delete_model(caller: CallerDependency, id: str) -> None:
    uploads.delete(caller, UploadKind.MODEL, id)


@router.post(
    "/inputs",
    status_code=201,
    summary="Store sample inputs for later jobs",
    responses={200: {"model": schemas.StoredFile, "description": "The inputs were stored already."}} | BAD_BODY,
)
def create_inputs(
    caller: CallerDependency, response: Response, inputs: Annotated[UploadFile, File(description=SAMPLES)]
) -> schemas.StoredFile:
    return schemas.StoredFile.model_validate(_store(caller, UploadKind.INPUTS, inputs, response))


@router.get("/inputs/{id}", summary="Are these sample inputs stored?", responses=_NO_INPUTS)
def get_inputs(caller: CallerDependency, id: str) -> schemas.StoredFile:
    return schemas.StoredFile.model_validate(uploads.find(caller, UploadKind.INPUTS, id))


@router.delete("/inputs/{id}", status_code=204, summary="Delete stored sample inputs", responses=_NO_INPUTS)
def delete_inputs(caller: CallerDependency, id: str) -> None:
    uploads.delete(caller, UploadKind.INPUTS, id)
