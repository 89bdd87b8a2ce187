"""The `slotwise` command."""

import os
import re
import signal
import sys

from slotwise.core.errors import StartupError


def main() -> None:
    try:
        sys.exit(_run(sys.argv[1:]))
    except StartupError as error:
        sys.exit(f"slotwise: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:  # as in `slotwise --help | head`
        os._exit(128 + signal.SIGPIPE)


def _run(words: list[str]) -> int:
    from slotwise.cli import commands  # here, so that Ctrl-C during slow imports is caught too
    from slotwise.cli.options import suggestion

    name = "serve"
    if words and re.fullmatch("[a-zA-Z][a-zA-Z-]*", words[0]):
        name, *words = words
    if name == "help":
        return _run([*words[:1], "--help"])
    if name not in commands.names():
        raise StartupError(f"unknown command {name}{suggestion(name, commands.names())}")
    status: int = commands.load(name).run(words)
    return status
