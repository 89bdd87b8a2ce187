"""Serve a model over HTTP. This is the default command."""

import logging

from slotwise import models
from slotwise.cli import arguments
from slotwise.core.settings import Settings

log = logging.getLogger(__name__)


def run(words: list[str]) -> int:
    settings = arguments.read(Settings, words, "serve")
    if settings.pooling and not settings.embeddings:
        log.warning("--pooling has no effect without --embeddings")
    if "none" in settings.spec_type and (settings.spec_draft_model or settings.spec_draft_hf):
        log.warning("the draft model is not used, because of --spec-type none")

    from slotwise.web import server  # after the flags, so that a typo is answered at once

    # Whatever can fail quickly does so before a long download.
    settings.api_keys()
    sockets = server.listen(settings)
    path = models.locate(settings)
    alias = settings.alias or ((settings.hf_repo,) if settings.hf_repo else ())
    found = {"alias": alias, "spec_draft_model": models.locate_draft(settings)}
    server.serve(settings.model_copy(update=found), path, sockets)
    return 0
