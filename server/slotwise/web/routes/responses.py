"""OpenAI's Responses API."""

from fastapi import Request, Response

from slotwise.protocols.responses.reply import ResponsesWriter
from slotwise.protocols.responses.request import ResponsesBody
from slotwise.web.access_log import record_of
from slotwise.web.generation import generate
from slotwise.web.images import prepared
from slotwise.web.replies import JsonResponse
from slotwise.web.routing import Body, ModelDep, Router
from slotwise.web.state import AppState

router = Router()


@router.on("POST", "/v1/responses", "/responses")
async def create(request: Request, model: ModelDep, body: Body[ResponsesBody]) -> Response:
    """Create a response"""
    store, owner = AppState.of(request).responses, record_of(request.scope).owner
    return await generate(
        request, model, lambda serving: ResponsesWriter(body, serving, store, owner)
    )


@router.on("POST", "/v1/responses/input_tokens", "/responses/input_tokens")
async def count(request: Request, model: ModelDep, body: Body[ResponsesBody]) -> Response:
    """Count a response's input tokens"""
    store, owner = AppState.of(request).responses, record_of(request.scope).owner
    tokens = await prepared(
        request, model, lambda: body.read(store, owner).request, model.preprocessor.count
    )
    return JsonResponse({"object": "response.input_tokens", "input_tokens": tokens})


@router.on("GET", "/v1/responses/{id}", "/responses/{id}")
async def retrieve(request: Request, id: str) -> Response:
    """Retrieve a stored response"""
    return JsonResponse(AppState.of(request).responses.response(record_of(request.scope).owner, id))


@router.on("DELETE", "/v1/responses/{id}", "/responses/{id}")
async def delete(request: Request, id: str) -> Response:
    """Delete a stored response"""
    AppState.of(request).responses.delete(record_of(request.scope).owner, id)
    return JsonResponse({"id": id, "object": "response", "deleted": True})
