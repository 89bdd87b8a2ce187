"""Every route of the server."""

from slotwise.core.settings import ServerSettings
from slotwise.web.routes import (
    docs,
    embeddings,
    models,
    page,
    responses,
    slots,
    status,
    text,
    tokens,
)
from slotwise.web.routing import Router


def routers(settings: ServerSettings) -> list[Router]:
    """They are searched in this order, so the busiest come first."""
    api = [text.router, text.anthropic, responses.router, embeddings.router, tokens.router]
    api += [status.public, status.router, slots.router, models.router]
    api += [models.loading] if settings.is_router else []
    return [*api, docs.router(api), page.router(settings)]
