"""The file of --models-preset, llama-server's INI or TOML: a section of flags for each model.

Not configparser, which rejects a key before the first section, and joins indented lines.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from slotwise.cli.options import Option, flags
from slotwise.cli.sources import keys_of, line_of, read_toml
from slotwise.core.errors import StartupError
from slotwise.core.files import read_text
from slotwise.core.settings import Settings

ALL = "*"  # the section for every model

# As in llama-server, a comment may start anywhere but in a heading. Unlike there, quotes around a
# whole value are not part of it.
_HEADING = re.compile(r"\[\s*([^]]*?)\s*]\s*(?:[;#].*)?")
_PAIR = re.compile(r'([\w.-]+)\s*=\s*(?:"([^"]*)"|([^;#]*?))\s*(?:[;#].*)?')


class Entry(NamedTuple):
    key: str
    value: Any
    where: str


class Preset(NamedTuple):
    sections: dict[str, list[Entry]]
    folder: Path  # that relative paths start from


def read_preset(path: Path) -> Preset:
    is_toml = path.suffix.lower() == ".toml"
    sections: dict[str, list[Entry]] = {}
    for name, entry in _toml(path) if is_toml else _ini(path):
        entries = sections.setdefault(name, [])
        if entry:
            entries.append(entry)
    return Preset(sections, path.parent if is_toml else Path())


def _ini(path: Path) -> Iterator[tuple[str, Entry | None]]:
    section = "default"  # llama-server's name for a model that has no heading
    for number, line in enumerate(map(str.strip, read_text(path).split("\n")), 1):
        where = f"{path}, line {number}"
        if heading := _HEADING.fullmatch(line):
            section = heading[1] or "default"
            yield section, None
        elif pair := _PAIR.fullmatch(line):
            if pair[1] != "version":
                yield section, Entry(pair[1], pair[2] or pair[3] or "", f"{where}: {pair[1]}")
        elif line and line[0] not in ";#":
            raise StartupError(f"{where}: expected [MODEL] or KEY = VALUE")


def _toml(path: Path) -> Iterator[tuple[str, Entry | None]]:
    """Keys before the first table are for every model."""
    document, text = read_toml(path)
    settings = keys_of(flags(Settings))

    def is_model(key: str, value: Any) -> bool:
        spelling = settings.get(key.replace("_", "-"))
        option = spelling and spelling.option
        return isinstance(value, dict) and not (isinstance(option, Option) and Any in option.leaves)

    def read(names: list[str], table: dict[str, Any]) -> Iterator[tuple[str, Entry | None]]:
        """To TOML, [qwen3.5] is a table within a table."""
        name = ".".join(names) or ALL
        above = line_of(name, text) - 1 if names else 0
        below = text.split("\n", above)[-1]
        if not table:
            yield name, None
        for key, value in table.items():
            if is_model(key, value):
                yield from read([*names, key], value)
            else:
                yield name, Entry(key, value, f"{path}, line {above + line_of(key, below)}: {key}")

    return read([], document)
