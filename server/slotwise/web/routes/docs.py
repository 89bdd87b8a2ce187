"""The OpenAPI document. FastAPI describes the routes, and msgspec their bodies."""

from collections.abc import Sequence

import msgspec
from fastapi import Request, Response
from fastapi.routing import APIRoute

from slotwise.web.replies import JsonResponse
from slotwise.web.routing import Router, body_type
from slotwise.web.state import AppState


def router(described: Sequence[Router]) -> Router:
    routes = [route for each in described for route in each.routes if isinstance(route, APIRoute)]
    bodies = {route.name: body for route in routes if (body := body_type(route.endpoint))}
    router = Router()

    @router.on("GET", "/openapi.json")
    async def openapi(request: Request) -> Response:
        """Describe the API"""
        prefix, document = AppState.of(request).settings.path_prefix, request.app.openapi()
        references, schemas = msgspec.json.schema_components(
            list(bodies.values()), ref_template="#/components/schemas/{name}"
        )
        for path, schema in zip(bodies, references, strict=True):
            content = {"application/json": {"schema": schema}}
            document["paths"][prefix + path]["post"]["requestBody"] = {"content": content}
        document["components"]["schemas"].update(schemas)
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        return JsonResponse(document)

    return router
