"""The routes of Anthropic's Messages API."""

from slotwise.core.messages import Json
from slotwise.protocols.anthropic.errors import word
from slotwise.protocols.anthropic.reply import Reply
from slotwise.protocols.anthropic.request import MessagesBody
from slotwise.web.generation import generating
from slotwise.web.route import Call, Route


def routes() -> list[Route]:
    return [
        Route("POST", ("/v1/messages",), "Create a message", generating(Reply), MessagesBody, word),
        Route(
            "POST",
            ("/v1/messages/count_tokens",),
            "Count a message's input tokens",
            _count,
            MessagesBody,
            word,
        ),
    ]


async def _count(call: Call[MessagesBody]) -> Json:
    model = call.service.model
    return {"input_tokens": await call.service.in_thread(lambda: model.count(call.body.request()))}
