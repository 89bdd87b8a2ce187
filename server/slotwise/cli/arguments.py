"""What every command does with its words before its own work begins."""

import logging
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from slotwise.cli import commands, reference
from slotwise.cli.parse import S, parse
from slotwise.core import logs
from slotwise.core.settings.flag import Section
from slotwise.core.settings.serving import Logs

log = logging.getLogger(__name__)


def read(model: type[S], words: Sequence[str], command: str) -> S:
    """The settings, with logging set up. A flag such as --help ends the process here."""
    settings, general, notes = parse(model, words, os.environ)
    start_logging(settings if isinstance(settings, Logs) else Logs())
    if general.help:
        print(_help(model, command), flush=True)
    elif general.version:
        print(f"slotwise {version('slotwise')} (llama-cpp-python {version('llama-cpp-python')})")
    elif general.list_devices:
        print(_devices(getattr(settings, "rpc", ())))
    else:
        for note in notes:
            log.warning("%s", note)
        return settings
    sys.exit(0)


def start_logging(wanted: Logs) -> None:
    logs.configure(
        jsonl=wanted.log_jsonl,
        verbose=wanted.verbose,
        quiet=wanted.log_disable,
        file=wanted.log_file,
    )


def _help(model: type[Section], command: str) -> str:
    lines = ["Usage: slotwise [COMMAND] [FLAGS]", "", "Commands:"]
    for name in commands.names() if command == "serve" else [command]:
        lines.append(f"  {name:12}{(commands.load(name).__doc__ or '').splitlines()[0]}")
    return "\n".join([*lines, reference.usage(model)])


def _devices(endpoints: Sequence[str]) -> str:
    from slotwise.backend.devices import accelerators  # loads the library

    lines = [f"  {device}" for device in accelerators(endpoints)] or [
        "  (none: models run on the CPU)"
    ]
    return "\n".join(["Available devices:", *lines])
