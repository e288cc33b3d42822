from typing import Literal

from fastapi import APIRouter

from app import schemas
from app.problems import ProblemError, documented
from converters.options import suggestion
from converters.targets import TARGETS
from converters.targets.support import COLUMNS, OperatorSource, operator_support

router = APIRouter(prefix="/v1/targets", tags=["Targets"])


@router.get("", summary="List the targets and their options")
def list_targets() -> schemas.TargetList:
    return schemas.TargetList(
        targets=[
            schemas.TargetInfo(
                name=target.name,
                description=target.description,
                artifacts=list(target.artifacts),
                verified_on=target.verified_on,
                options=target.options.model_json_schema(),
            )
            for target in TARGETS.values()
        ]
    )


@router.get(
    "/{target}/ops",
    summary="List a source format's operators, and whether a target supports each",
    description="The target may also be `qnn`, which is `hexagon` with `backend=qnn`.",
    responses=documented({404: "`unknown_target`", 422: "`invalid_request`"}),
)
def list_operators(target: str, source: Literal[OperatorSource, "all"] = "onnx") -> schemas.OperatorList:
    if target not in COLUMNS:
        raise ProblemError(404, "unknown_target", f"There is no such target. {suggestion(target, COLUMNS)}")
    return schemas.OperatorList(
        target=target, ops=[op for op in operator_support(target) if source in (op.source, "all")]
    )
