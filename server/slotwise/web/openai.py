"""The routes of OpenAI's chat completions and text completions."""

from slotwise.core.messages import Json
from slotwise.protocols.openai.chat import ChatCompletion
from slotwise.protocols.openai.chat_request import ChatBody
from slotwise.protocols.openai.completions import CompletionBody, TextCompletion
from slotwise.web.generation import generating
from slotwise.web.route import Call, Route


def routes() -> list[Route]:
    return [
        Route(
            "POST",
            ("/v1/chat/completions", "/chat/completions"),
            "Reply to a conversation",
            generating(ChatCompletion),
            ChatBody,
        ),
        Route(
            "POST",
            ("/v1/completions",),
            "Continue a text",
            generating(TextCompletion),
            CompletionBody,
        ),
        Route(
            "POST",
            ("/v1/chat/completions/input_tokens", "/chat/completions/input_tokens"),
            "Count a conversation's tokens",
            _count,
            ChatBody,
        ),
    ]


async def _count(call: Call[ChatBody]) -> Json:
    model = call.service.model
    count = await call.service.in_thread(lambda: model.count(call.body.request()))
    return {"object": "response.input_tokens", "input_tokens": count}
