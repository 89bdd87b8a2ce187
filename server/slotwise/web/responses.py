"""The routes of OpenAI's Responses API, around one store."""

from slotwise.core.messages import Json
from slotwise.protocols.responses.reply import Response
from slotwise.protocols.responses.request import ResponsesBody
from slotwise.protocols.responses.store import Store
from slotwise.web.generation import generate
from slotwise.web.route import Call, Route


def routes() -> list[Route]:
    store = Store()

    async def create(call: Call[ResponsesBody]) -> object:
        owner = call.entry.owner
        return await generate(call, lambda serving: Response(call.body, serving, store, owner))

    async def count(call: Call[ResponsesBody]) -> Json:
        model, owner = call.service.model, call.entry.owner
        tokens = await call.service.in_thread(
            lambda: model.count(call.body.read(store, owner).request)
        )
        return {"object": "response.input_tokens", "input_tokens": tokens}

    async def retrieve(call: Call[None]) -> Json:
        return store.response(call.entry.owner, call.request.path_params["id"])

    async def delete(call: Call[None]) -> Json:
        id = call.request.path_params["id"]
        store.delete(call.entry.owner, id)
        return {"id": id, "object": "response", "deleted": True}

    one = ("/v1/responses/{id}", "/responses/{id}")
    return [
        Route("POST", ("/v1/responses", "/responses"), "Create a response", create, ResponsesBody),
        Route(
            "POST",
            ("/v1/responses/input_tokens", "/responses/input_tokens"),
            "Count a response's input tokens",
            count,
            ResponsesBody,
        ),
        Route("GET", one, "Retrieve a stored response", retrieve),
        Route("DELETE", one, "Delete a stored response", delete),
    ]
