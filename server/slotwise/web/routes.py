"""Every route of the server."""

from slotwise.core.settings import Settings
from slotwise.web import (
    anthropic,
    embeddings,
    native,
    openai,
    page,
    responses,
    slots,
    status,
    tokens,
)
from slotwise.web.route import Route


def table(settings: Settings) -> list[Route]:
    return [
        *openai.routes(),
        *responses.routes(),
        *anthropic.routes(),
        *native.routes(),
        *embeddings.routes(),
        *tokens.routes(),
        *status.routes(),
        *slots.routes(),
        *page.routes(settings),
    ]
