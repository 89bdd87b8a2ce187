"""The three places where settings are written: config files, variables and the command line."""

import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from slotwise.cli.options import Option, Spelling, suggestion
from slotwise.cli.unsupported import UnsupportedFlag
from slotwise.core.errors import StartupError
from slotwise.core.files import read_text, shipped
from slotwise.core.settings.flag import NO, YES

Spellings = Mapping[str, Spelling]
LONG_DASHES = "\N{EN DASH}\N{EM DASH}"  # what blogs and word processors make of --


class FlagUse(NamedTuple):
    """One use of a flag. `where` is how the user wrote it, for messages."""

    option: Option | UnsupportedFlag
    value: Any
    where: str


def from_words(
    words: Sequence[str], table: Spellings, operands: Sequence[Option] = ()
) -> Iterator[FlagUse]:
    """Flags are matched whole: argparse would read an unknown -ctx as -c with the value tx."""
    rest, unfilled = list(words), list(operands)
    while rest:
        word = rest.pop(0)
        name, equals, inline = _partition(word)
        if not name:  # a space after a line's backslash, or an empty "$EXTRA"
            continue
        if unfilled and not name.startswith(("-", *LONG_DASHES)):
            operand = unfilled[0] if unfilled[0].flag.repeat else unfilled.pop(0)
            yield FlagUse(operand, word, operand.name.strip("[.]"))
            continue
        if name not in table:
            raise StartupError(_unknown(word, table))
        option = table[name].option
        if not option.takes_value:
            yield _use(table[name], inline if equals else True, name)
        elif equals:
            yield FlagUse(option, inline, name)
        elif rest and _partition(rest[0])[0] not in table:
            yield FlagUse(option, rest.pop(0), name)
        elif isinstance(option, Option) and "on" in option.leaves:
            yield FlagUse(option, "on", name)  # -fa took no value in older llama-servers
        else:
            raise StartupError(f"{name} needs a value")


def _partition(word: str) -> tuple[str, str, str]:
    """At a flag's equals sign, with its name spelled as the tables have it."""
    name, equals, inline = word.partition("=") if word.startswith("-") else (word, "", "")
    return name.replace("_", "-").strip(), equals, inline


def _unknown(word: str, table: Spellings) -> str:
    if word.startswith(("-", *LONG_DASHES)):
        word = word.partition("=")[0]
        return f"unknown flag {word}{suggestion(word.lstrip(LONG_DASHES), table)}"
    if word.endswith(".gguf"):
        return f"unexpected {word}; did you mean -m {word}?"
    return f"unexpected {word!r}: it follows no flag that takes a value"


def from_environment(environment: Mapping[str, str], table: Spellings) -> Iterator[FlagUse]:
    for name, value in sorted(environment.items()):
        value = value.rstrip("\r\n")  # from an env file with Windows line ends
        if not value:  # as compose files pass on a variable that is not set
            continue
        if name in table:
            yield _use(table[name], value, name)
        elif name.startswith("LLAMA_ARG_"):
            reason = f"there is no such variable{suggestion(name, table)}"
            yield FlagUse(UnsupportedFlag([], [], True, reason, refused=False), value, name)


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped("configs").glob("*.toml"))}


def from_config(name: str, table: Spellings) -> Iterator[FlagUse]:
    """A key is a flag without its dashes. Paths are relative to the file."""
    path, keys = _find_config(name), keys_of(table)
    document, text = read_toml(path)
    for key, value in document.items():
        where = f"{path}, line {line_of(key, text)}: {key}"
        yield from_key(key, value, where, keys, path.parent)


def read_toml(path: Path) -> tuple[dict[str, Any], str]:
    """The document, and its text."""
    text = read_text(path)
    try:
        return tomllib.loads(text), text
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid TOML: {error}") from None


def keys_of(table: Spellings) -> dict[str, Spelling]:
    return {flag.lstrip("-"): spelling for flag, spelling in table.items() if _is_key(spelling)}


def from_key(key: str, value: Any, where: str, keys: Spellings, folder: Path) -> FlagUse:
    spelling = keys.get(key.replace("_", "-").lstrip("-"))
    if spelling is None:
        hint = "; keys go under no [heading]" if isinstance(value, dict) else ""
        raise StartupError(f"{where} is not a setting{hint or suggestion(key.lower(), keys)}")
    option = spelling.option
    if isinstance(option, Option) and option.is_path:
        if option.flag.repeat:
            items = re.split(r"\s*,\s*", value) if isinstance(value, str) else value
            items = items if isinstance(items, list) else [items]
            value = [_within(folder, item) for item in items if str(item).strip()]
        else:
            value = _within(folder, value)
    return _use(spelling, value, where)


def _within(folder: Path, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return Path(value) if value.startswith("~") else folder / value


def _is_key(spelling: Spelling) -> bool:
    option = spelling.option
    if isinstance(option, UnsupportedFlag):
        return True
    return not option.flag.action and option.field not in ("config", "escape")


def _find_config(name: str) -> Path:
    path = Path(name).expanduser() if name.startswith("~/") else Path(name)
    with suppress(OSError):  # a name that is too long for a file
        if name != path.name or path.is_file():
            return path
    if preset := presets().get(name.removesuffix(".toml")):
        return preset
    raise StartupError(f"{name} is neither a file nor a preset ({', '.join(presets())})")


def line_of(key: str, text: str) -> int:
    """tomllib keeps no positions."""
    match = re.search(rf"""^[ \t\["']*{re.escape(key)}["' \t]*[=.\]]""", text, re.MULTILINE)
    return text.count("\n", 0, match.start() if match else 0) + 1


def _use(spelling: Spelling, value: Any, where: str) -> FlagUse:
    option = spelling.option
    if not option.takes_value:
        word = str(value).strip().lower()
        if word not in YES + NO:
            raise StartupError(f"{where}: expected true or false, not {value!r}")
        return FlagUse(option, word in (NO if spelling.negated else YES), where)
    if isinstance(value, bool) and isinstance(option, Option) and "on" not in option.leaves:
        raise StartupError(f"{where}: expected a value, not true or false")
    return FlagUse(option, value, where)
