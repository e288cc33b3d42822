"""Assembles the FastAPI app."""

from typing import Any

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline
from pydantic import BaseModel

from app.metrics import TimeRequests, make_registry
from app.origins import RefuseForeignPages
from app.problems import Problem, install_problem_handlers
from app.routes import artifacts, batches, health, jobs, key, models, pages, targets
from app.service import Service
from converters import __version__
from converters.targets import TARGETS


def create_app(service: Service) -> FastAPI:
    app: FastAPI = FastAPIOffline(
        title="Lowerdeck",
        version=__version__,
        description="Converts ML models, runs every artifact, and compares it with its source.",
        redoc_url=None,
        # By default Swagger UI sends the schema to an outside validator.
        swagger_ui_parameters={"validatorUrl": None, "tryItOutEnabled": True},
    )
    app.state.service, app.state.metrics = service, make_registry(service.store)
    app.add_middleware(RefuseForeignPages, service)
    app.add_middleware(TimeRequests, app.state.metrics)
    install_problem_handlers(app)
    for routes in (jobs, artifacts, models, batches, targets, key, health, pages):
        app.include_router(routes.router)

    # These schemas are added by hand, because no route has them as a typed body: options are JSON in a form field.
    document = app.openapi()
    schemas: dict[str, Any] = document["components"]["schemas"]
    bodies: list[type[BaseModel]] = [Problem, *(target.options for target in TARGETS.values())]
    for model in bodies:
        schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
        for name, nested in {**schema.pop("$defs", {}), model.__name__: schema}.items():
            schemas.setdefault(name, nested)
    # Swagger UI shows a file picker only for this schema, and would send sample text for an optional file.
    for form in (schema["properties"] for name, schema in schemas.items() if name.startswith("Body_")):
        for name in form.keys() & {"model", "inputs"}:
            form[name] = {"type": "string", "format": "binary", "description": form[name]["description"]}
    app.openapi = lambda: document  # type: ignore[method-assign]
    return app
