"""Where log lines go, and in what form. Each process calls `configure` once.

A record's `extra={"fields": {...}}` become keys of its JSON line. As text, a record is one line
whatever it quotes; tracebacks and records with `extra={"multiline": True}` go on, indented.
"""

import json
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from logging.handlers import WatchedFileHandler
from pathlib import Path

from slotwise.core.errors import StartupError

# What can end a line, drive a terminal or reverse the text that follows.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
log = logging.getLogger(__name__)
subject = ContextVar("subject", default="")  # the model that is spoken of, where there are several

_NAME_LENGTH = 80
_MOST_NOTICES = 500  # clients choose the names, and must not be able to fill the log
_logged: set[tuple[str, str]] = set()


class _TextLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        model = f"[{subject.get()}] " if subject.get() else ""
        text = f"{self.formatTime(record, '%H:%M:%S')} {level}{model}{record.getMessage()}"
        lines = text.split("\n") if hasattr(record, "multiline") else [text]
        if record.exc_info:
            lines += self.formatException(record.exc_info).split("\n")
        return "\n  ".join(_CONTROL.sub(lambda it: ascii(it[0])[1:-1], line) for line in lines)


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **({"model": subject.get()} if subject.get() else {}),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


class _LogFile(WatchedFileHandler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            super().emit(record)
        except OSError:  # opening the file again after a rotation, which must not fail the caller
            self.handleError(record)


def configure(
    *, jsonl: bool, verbose: bool, quiet: bool, file: Path | None, spare_stdout: bool = False
) -> None:
    """Text goes to stderr and JSON lines to stdout, as in llama-server; `file` gets a copy."""
    stream = sys.stdout if jsonl and not spare_stdout else sys.stderr
    handlers: list[logging.Handler] = [logging.StreamHandler(stream)]
    if file is not None:
        try:
            handlers.append(_LogFile(file, encoding="utf-8"))
        except OSError as error:
            raise StartupError(f"cannot write the log to {file}: {error.strerror}") from None
    for handler in handlers:
        handler.setFormatter(_JsonLines() if jsonl else _TextLines())
    logging.basicConfig(level=logging.WARNING, handlers=handlers, force=True)
    logging.getLogger("slotwise").setLevel(logging.DEBUG if verbose else logging.INFO)
    logging.disable(logging.WARNING if quiet else logging.NOTSET)


@contextmanager
def about(model: str) -> Iterator[None]:
    """Lines name this model meanwhile, and so do those of the tasks that start meanwhile."""
    token = subject.set(model)
    try:
        yield
    finally:
        subject.reset(token)


def log_once(message: str, name: str) -> None:
    """Tell of something that clients send and this server does not use: `name`, as the `%r`."""
    name = name[:_NAME_LENGTH]
    if (message, name) in _logged or len(_logged) >= _MOST_NOTICES:
        return
    _logged.add((message, name))
    log.warning(message, name)
    if len(_logged) == _MOST_NOTICES:
        log.warning("further unused parts of requests will not be logged")
