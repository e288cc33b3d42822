from app import schemas
from app.access import CallerDependency, guarded_router

router = guarded_router("/v1/key", "Access")


@router.get("", summary="Check an API key, and get its name")
def get_key(caller: CallerDependency) -> schemas.Key:
    return schemas.Key(name=caller.key_name)
