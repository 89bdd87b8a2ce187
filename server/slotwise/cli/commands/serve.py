"""Serve a model over HTTP. This is the default command."""

from slotwise import models
from slotwise.cli import arguments
from slotwise.core.settings import Settings


def run(words: list[str]) -> int:
    settings = arguments.read(Settings, words, "serve", prints=False)

    from slotwise.web import server, sockets  # after the flags, so that a typo is answered at once

    # The keys and the port are tried before a long download. A key file is read this once,
    # because it may be a pipe.
    keys = {"api_key": settings.api_keys(), "api_key_file": None}
    bound = sockets.listen(settings)
    path = models.locate(settings)
    alias = settings.alias or ((settings.hf_repo,) if settings.hf_repo else ())
    found = {"alias": alias, "spec_draft_model": models.locate_draft(settings)}
    server.serve(settings.model_copy(update=keys | found), path, bound)
    return 0
