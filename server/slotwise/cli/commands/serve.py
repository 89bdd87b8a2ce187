"""Serve one model or several over HTTP. This is the default command."""

import logging
from functools import partial

from slotwise.cli import arguments
from slotwise.cli.catalogue import catalogue
from slotwise.cli.precedence import notes_on_overruled
from slotwise.core.settings import Settings
from slotwise.models import kinds
from slotwise.models.header import read_header
from slotwise.models.resolve import located

log = logging.getLogger(__name__)


def run(words: list[str]) -> int:
    parsed = arguments.read_all(Settings, words, "serve", prints=False)

    from slotwise.web import server, sockets  # after the flags, so that a typo is answered at once

    # The keys and the port are tried before a long download. A key file is read this once,
    # because it may be a pipe.
    keys = {"api_key": parsed.settings.api_keys(), "api_key_file": None}
    settings = parsed.settings.model_copy(update=keys)
    bound = sockets.listen(settings)
    if settings.is_router:
        server.serve(settings, partial(catalogue, parsed), bound)
        return 0
    settings, path = located(settings)
    for note in notes_on_overruled(kinds.recognised(settings, read_header(path))):
        if note not in parsed.notes:
            log.warning("%s", note)
    server.serve(settings, path, bound)
    return 0
