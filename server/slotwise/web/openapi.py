"""The route table as an OpenAPI document. FastAPI cannot describe msgspec's Structs by itself."""

from collections.abc import Sequence
from importlib.metadata import version

import msgspec
from starlette.routing import compile_path

from slotwise.core.messages import Json
from slotwise.web.route import Route


def describe(routes: Sequence[Route], prefix: str) -> Json:
    bodies = [route.body for route in routes if route.body]
    references, schemas = msgspec.json.schema_components(
        bodies, ref_template="#/components/schemas/{name}"
    )
    schema_of = dict(zip(bodies, references, strict=True))
    paths: Json = {}
    for route in routes:
        _, path, parameters = compile_path(prefix + route.paths[0])
        operation: Json = {
            "summary": route.summary,
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in parameters
            ],
            "responses": {"200": {"description": "The reply"}},
            "security": [] if route.public else [{"key": []}, {}],
        }
        if route.body:
            content = {"application/json": {"schema": schema_of[route.body]}}
            operation["requestBody"] = {"content": content}
        paths.setdefault(path, {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "slotwise", "version": version("slotwise")},
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }
