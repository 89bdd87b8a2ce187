"""Every route of the server."""

from slotwise.core.settings import Settings
from slotwise.protocols.openai.chat import ChatCompletion
from slotwise.protocols.openai.chat_request import ChatBody
from slotwise.protocols.openai.completions import CompletionBody, TextCompletion
from slotwise.web import anthropic, embeddings, native, page, responses, slots, status, tokens
from slotwise.web.generation import generating
from slotwise.web.route import Route


def table(settings: Settings) -> list[Route]:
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
            tokens.count_chat,
            ChatBody,
        ),
        *responses.routes(),
        *anthropic.routes(),
        *native.routes(),
        *embeddings.routes(),
        Route("POST", ("/tokenize",), "Text to tokens", tokens.tokenize, tokens.TokenizeBody),
        Route("POST", ("/detokenize",), "Tokens to text", tokens.detokenize, tokens.DetokenizeBody),
        Route("POST", ("/apply-template",), "Render a prompt", tokens.apply_template, ChatBody),
        Route("GET", ("/health", "/v1/health"), "Check readiness", status.health, public=True),
        Route("GET", ("/v1/models", "/models"), "List the model", status.models),
        Route("GET", ("/v1/models/{name:path}",), "Describe the model", status.model),
        Route("GET", ("/props",), "Show the settings in force", status.props),
        Route("GET", ("/metrics",), "Prometheus metrics", status.metrics),
        Route("GET", ("/slots",), "Show what each slot is doing", slots.listing),
        Route("POST", ("/slots/{id_slot}",), "Save, restore or erase", slots.act, slots.SlotBody),
        *page.routes(settings),
    ]
