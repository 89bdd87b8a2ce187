"""The ASGI application: FastAPI's routes, inside CORS, inside the access log."""

from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from slotwise.core.errors import RequestError
from slotwise.web.access_log import AccessLog, record_of
from slotwise.web.replies import refusal
from slotwise.web.routes import routers
from slotwise.web.state import AppState


def create_app(state: AppState) -> ASGIApp:
    app = FastAPI(
        title="slotwise",
        version=version("slotwise"),
        openapi_url=None,  # routes/docs.py serves it, behind the key
        redirect_slashes=False,
        exception_handlers={RequestError: _refuse, 404: _no_route, 405: _no_route},
    )
    app.state.slotwise = state
    for router in routers(state.settings):
        app.include_router(router, prefix=state.settings.path_prefix)
    return AccessLog(state.access.with_cors(app), state.metrics)


async def _refuse(request: Request, error: RequestError) -> Response:
    return refusal(error, record_of(request.scope))


async def _no_route(request: Request, problem: HTTPException) -> Response:
    """Only those who are let in learn which routes there are."""
    try:
        AppState.of(request).access.authorize(request.headers)
    except RequestError as error:
        return await _refuse(request, error)
    message = f"there is no route {request.method} {request.scope['path'][:200]}"
    if request.scope["path"].startswith("/api/"):
        base = f"{AppState.of(request).settings.path_prefix}/v1"
        message += (
            f"; this is not Ollama: choose an OpenAI provider, with a base URL ending in {base}"
        )
    response = await _refuse(request, RequestError(message, status=problem.status_code))
    response.headers.update(problem.headers or {})
    return response
