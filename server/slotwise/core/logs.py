"""Where log lines go, and in what form. Each process calls `configure` once.

A record's `extra={"fields": {...}}` become keys of its JSON line.
"""

import json
import logging
import sys
from datetime import UTC, datetime
from pathlib import Path

from slotwise.core.errors import StartupError


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return f"{self.formatTime(record, '%H:%M:%S')} {level}{record.message}"


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def configure(
    *, jsonl: bool, verbose: bool, quiet: bool, file: Path | None, spare_stdout: bool = False
) -> None:
    """Text goes to stderr and JSON lines to stdout, as in llama-server; `file` gets a copy."""
    stream = sys.stdout if jsonl and not spare_stdout else sys.stderr
    handlers: list[logging.Handler] = [logging.StreamHandler(stream)]
    if file is not None:
        try:
            handlers.append(logging.FileHandler(file, encoding="utf-8"))
        except OSError as error:
            raise StartupError(f"cannot write the log to {file}: {error.strerror}") from None
    for handler in handlers:
        handler.setFormatter(_JsonLines() if jsonl else _Text())
    logging.basicConfig(level=logging.WARNING, handlers=handlers, force=True)
    logging.getLogger("slotwise").setLevel(logging.DEBUG if verbose else logging.INFO)
    logging.disable(logging.WARNING if quiet else logging.NOTSET)
