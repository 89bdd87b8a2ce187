"""What every command does with its words before its own work begins."""

import logging
import os
import sys
from collections.abc import Iterable, Sequence
from importlib.metadata import version

from slotwise.cli import commands, reference
from slotwise.cli.parse import ParsedFlags, S, parse
from slotwise.cli.precedence import no_effect
from slotwise.core.settings import Settings
from slotwise.core.settings.flag import Section

log = logging.getLogger(__name__)


def read(model: type[S], words: Sequence[str], command: str, *, prints: bool = True) -> S:
    return read_all(model, words, command, prints=prints).settings


def read_all(model: type[S], words: Sequence[str], command: str, *, prints: bool) -> ParsedFlags[S]:
    """The flags, with logging set up. One such as --help ends the process here.

    A command that `prints` its results has standard output to itself.
    """
    parsed = parse(model, words, os.environ)
    settings, general = Settings.of(parsed.settings), parsed.general
    settings.start_logging(spare_stdout=prints)
    if general.help:
        print(reference.help_text(model, command), flush=True)
    elif general.version:
        print(f"slotwise {version('slotwise')} (llama-cpp-python {version('llama-cpp-python')})")
    elif general.list_devices:
        from slotwise.backend.devices import accelerators  # loads the library

        devices = list(map(str, accelerators(settings.rpc))) or ["(none: models run on the CPU)"]
        print("Available devices:", *devices, sep="\n  ")
    elif general.cache_list:
        commands.load("list").run([])
    elif general.completion_bash:
        commands.load("completion").run(["bash"])
    else:
        for note in parsed.notes:
            log.warning("%s", note)
        return parsed
    sys.exit(0)


def note_unused(flags: Section, fields: Iterable[str], circumstance: str) -> None:
    """Warn of those among `fields` that the user has set."""
    if given := flags.model_fields_set.intersection(fields):
        log.warning("%s", no_effect(given, circumstance))
