"""The ASGI application: the route table on FastAPI, inside the gate, inside the journal."""

from collections.abc import Callable, Sequence
from functools import cache

from fastapi import FastAPI
from starlette import routing
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from slotwise.core.errors import RequestError
from slotwise.core.settings import Settings
from slotwise.protocols.openai.errors import word
from slotwise.web.gate import Gate
from slotwise.web.journal import Journal, entry_of
from slotwise.web.openapi import describe
from slotwise.web.replies import refusal
from slotwise.web.route import Endpoint, Route
from slotwise.web.routes import table
from slotwise.web.service import Service


def path_prefix(settings: Settings) -> str:
    return f"/{settings.api_prefix.strip('/')}".rstrip("/")


def build(service: Service) -> ASGIApp:
    prefix, routes = path_prefix(service.settings), table(service.settings)
    app = FastAPI(
        docs_url=f"{prefix}/docs",
        openapi_url=f"{prefix}/openapi.json",
        redoc_url=None,
        swagger_ui_oauth2_redirect_url=None,
        redirect_slashes=False,
        exception_handlers={404: _no_route, 405: _no_route},
    )
    app.openapi = cache(lambda: describe(routes, prefix))  # type: ignore[method-assign]
    for route in routes:
        for path in route.paths:
            app.router.routes.append(
                routing.Route(prefix + path, Endpoint(service, route), methods=[route.method])
            )
    return Journal(Gate(app, service.settings, _finder(routes, prefix)), service.metrics)


def _finder(routes: Sequence[Route], prefix: str) -> Callable[[str, str], Route | None]:
    """Finds the route that will answer a method and a path, as the gate must know it first."""
    patterns = [
        (routing.compile_path(prefix + path)[0], route) for route in routes for path in route.paths
    ]

    def find(method: str, path: str) -> Route | None:
        method = "GET" if method == "HEAD" else method
        return next((r for each, r in patterns if r.method == method and each.match(path)), None)

    return find


async def _no_route(request: Request, problem: HTTPException) -> Response:
    message = f"there is no route {request.method} {request.scope['path'][:200]}"
    reply = refusal(
        RequestError(message, status=problem.status_code), word, entry_of(request.scope)
    )
    reply.headers.update(problem.headers or {})
    return reply
