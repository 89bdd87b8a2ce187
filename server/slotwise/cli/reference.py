"""The text of --help, and of docs/flags.md, which `make flags` writes from here."""

import inspect
import textwrap
from collections.abc import Iterator
from itertools import groupby

from slotwise.cli import commands
from slotwise.cli.options import GeneralFlags, Option, operands, options
from slotwise.cli.sources import presets
from slotwise.cli.unsupported import RENAMED, UNSUPPORTED
from slotwise.core.files import read_text
from slotwise.core.settings import Settings
from slotwise.core.settings.engine import Source
from slotwise.core.settings.flag import Section

INTRODUCTION = """\
# Flags

<!-- Written by `make flags` from server/slotwise/core/settings/. Edit that instead. -->

Each of llama-server's flags [works](#general), is [accepted with a note](#accepted-with-a-note) or
is [refused by name](#refused). A setting may also be a
[variable or a config key](commands.md#settings).

## Presets
"""


def _sections(model: type[Section]) -> Iterator[tuple[str, list[Option]]]:
    """Each heading with the options that its class declares."""
    shown: set[str] = set()
    for section in (GeneralFlags, *model.__mro__):
        if issubclass(section, Section):
            declared = inspect.get_annotations(section).keys() - shown  # a command may redefine one
            shown |= declared
            if own := [option for option in options(section) if option.field in declared]:
                yield (section.__doc__ or "").partition("\n")[0], own


def help_text(model: type[Section], command: str) -> str:
    """The server's flags are listed once, under `serve`. Other commands name their headings."""
    if command == "serve":
        lines, elsewhere = ["Usage: slotwise [COMMAND] [FLAGS]", "", "Commands:"], set()
        lines += [f"  {name:12}{commands.load(name).__doc__}" for name in commands.names()]
    else:
        usage = ["Usage: slotwise", command, *(each.name for each in operands(model)), "[FLAGS]"]
        lines = [" ".join(usage), "", str(commands.load(command).__doc__)]
        elsewhere = dict(_sections(Settings)).keys() - {Source.__doc__}
    sections = list(_sections(model))
    for heading, own in (section for section in sections if section[0] not in elsewhere):
        lines += ["", f"{heading}:"]
        for option in own:
            default = f" Default: {_default(option)}." if _default(option) else ""
            usage_line = f"{', '.join(_spellings(option))} {_placeholder(option)}"
            lines.append(f"  {option.flag.operand or usage_line}".rstrip())
            lines += [f"      {line}" for line in textwrap.wrap(_help(option) + default, 90)]
    if shared := "; ".join(heading for heading, _ in sections if heading in elsewhere):
        lines += ["", *textwrap.wrap(f"It also takes these from `slotwise --help`: {shared}.", 96)]
    return "\n".join(lines)


def page() -> str:
    lines = [INTRODUCTION, "| Preset | For |", "|---|---|"]
    for name, path in presets().items():
        lines.append(f"| `{name}` | {read_text(path).splitlines()[0].removeprefix('# ')} |")
    for heading, own in _sections(Settings):
        lines += ["", f"## {heading}", "", "| Flag | Meaning | Default |", "|---|---|---|"]
        lines += map(_row, own)
    for heading, refused in ("Accepted with a note", False), ("Refused", True):
        lines += ["", f"## {heading}", "", "| Flags | Message |", "|---|---|"]
        kind = (flag for flag in UNSUPPORTED if flag.refused == refused)
        for reason, group in groupby(kind, lambda flag: flag.reason):
            names = [name for flag in group for name in flag.names or flag.variables]
            lines.append(f"| {_code(names)} | {reason} |")
    lines += ["", "## Old names of variables", "", "| Old | Is read as |", "|---|---|"]
    lines += [f"| `{old}` | `{new}` |" for old, new in RENAMED.items()]
    return "\n".join(lines)


def _row(option: Option) -> str:
    *names, last = _spellings(option)
    spellings = _code([*names, f"{last} {_placeholder(option)}".rstrip()])
    variables = f" Variable: {_code(option.flag.env)}." if option.flag.env else ""
    default = _code([_default(option)]) if _default(option) else ""
    return f"| {spellings} | {_help(option)}{variables} | {default} |"


def _code(words: list[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def _spellings(option: Option) -> list[str]:
    """A negation is shown where it is the form that changes something."""
    return option.names + (option.negations if option.info.default is not False else [])


def _help(option: Option) -> str:
    words = [leaf for leaf in option.leaves if isinstance(leaf, str)]
    return option.flag.help + (f" Values: {', '.join(words)}." if words else "")


def _placeholder(option: Option) -> str:
    if not option.takes_value:
        return ""
    if option.is_path:
        return "PATH"
    if ... in option.leaves:  # from tuple[X, ...]
        return "LIST"
    return "N" if int in option.leaves or float in option.leaves else "TEXT"


def _default(option: Option) -> str:
    if option.flag.operand:
        return ""
    match option.info.get_default(call_default_factory=True):
        case None | False | {}:
            return ""
        case True:
            return "on"
        case tuple(items):
            return ",".join(map(str, items))
        case value:
            return str(value)


if __name__ == "__main__":
    print(page())
