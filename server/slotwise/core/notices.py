"""Tells the operator, once, of each thing that clients send and this server does not use."""

import logging

log = logging.getLogger(__name__)

_NAME_LENGTH = 80
_MOST_NOTICES = 500  # clients choose the names, and must not be able to fill the log
_logged: set[tuple[str, str]] = set()


def log_once(message: str, name: str) -> None:
    """`message` has one `%r`, for a name that comes from a request."""
    name = name[:_NAME_LENGTH]
    if (message, name) in _logged or len(_logged) >= _MOST_NOTICES:
        return
    _logged.add((message, name))
    log.warning(message, name)
    if len(_logged) == _MOST_NOTICES:
        log.warning("further unused parts of requests will not be logged")
