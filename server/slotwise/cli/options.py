"""The flags that a settings model yields, and every way to spell them."""

import difflib
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, get_args

from pydantic.fields import FieldInfo

from slotwise.cli.unsupported import RENAMED, UNSUPPORTED, UnsupportedFlag
from slotwise.core.settings import Settings
from slotwise.core.settings.flag import Flag, Section, flag


class GeneralFlags(Section):
    """General

    These flags steer the parsing itself, so they are not settings.
    """

    help: bool = flag(False, "Show the flags and exit.", "-h --usage", action=True)
    version: bool = flag(False, "Show the version and exit.", action=True)
    list_devices: bool = flag(False, "Show the devices and exit.", action=True)
    cache_list: bool = flag(False, "As `slotwise list`.", "-cl", action=True)
    completion_bash: bool = flag(False, "As `slotwise completion bash`.", action=True)
    config: tuple[str, ...] = flag(
        (), "A TOML file of flags, or a preset's name.", "--preset", repeat=True
    )
    escape: bool = flag(True, "Read backslash escapes in stop strings and DRY breakers.", "-e")
    jinja: bool = flag(True, "Templates are always Jinja, so --no-jinja gets a note.")
    spec_default: bool = flag(False, "Add ngram-mod to --spec-type.")


class Option(NamedTuple):
    field: str
    info: FieldInfo
    flag: Flag

    @property
    def name(self) -> str:
        return self.flag.operand or long_flag(self.field)

    @property
    def names(self) -> list[str]:
        """Short ones first."""
        if self.flag.operand:
            return []
        return sorted([self.name, *self.flag.names], key=lambda name: name.startswith("--"))

    @property
    def negations(self) -> list[str]:
        if self.takes_value or self.flag.action or self.field.startswith("no_"):
            return []
        return [*self.flag.off, f"--no-{self.name[2:]}"]

    @property
    def variables(self) -> list[str]:
        """llama-server's name comes first where it has another."""
        return [] if self.flag.action else [*self.flag.env, variable(self.name)]

    @property
    def takes_value(self) -> bool:
        return self.info.annotation not in (bool, bool | None)

    @property
    def is_path(self) -> bool:
        return Path in self.leaves

    @property
    def leaves(self) -> list[Any]:
        """The plain types and the literal words that a value is made of."""
        return _leaves(self.info.annotation)


def _leaves(annotation: Any) -> list[Any]:
    if arguments := get_args(annotation):
        return [leaf for argument in arguments for leaf in _leaves(argument)]
    return [annotation]


def long_flag(field: str) -> str:
    return f"--{field.replace('_', '-')}"


def variable(name: str) -> str:
    return f"LLAMA_ARG_{name.lstrip('-').replace('-', '_').upper()}"


@functools.cache
def options(model: type[Section]) -> list[Option]:
    return [
        Option(field, info, each)
        for field, info in model.model_fields.items()
        for each in info.metadata
        if isinstance(each, Flag)
    ]


def operands(model: type[Section]) -> list[Option]:
    return [option for option in options(model) if option.flag.operand]


class Spelling(NamedTuple):
    option: Option | UnsupportedFlag
    negated: bool = False


def _accepted(model: type[Section]) -> list[Option]:
    """Every command reads the server's flags, so that one preset serves all. Its own come last."""
    return options(GeneralFlags) + options(Settings) + options(model)


def flags(model: type[Section]) -> dict[str, Spelling]:
    table = {name: Spelling(each) for each in UNSUPPORTED for name in each.names}
    for option in _accepted(model):
        table |= dict.fromkeys(option.names, Spelling(option))
        table |= dict.fromkeys(option.negations, Spelling(option, negated=True))
    return table


def variables(model: type[Section]) -> dict[str, Spelling]:
    table: dict[str, Spelling] = {}
    for each in UNSUPPORTED:
        names = [variable(name) for name in each.names if name.startswith("--")]
        table |= dict.fromkeys(names + each.variables, Spelling(each))
    for option in _accepted(model):
        table |= dict.fromkeys(option.variables, Spelling(option))
        if option.negations:
            negations = (name.replace("_ARG_", "_ARG_NO_") for name in option.variables)
            table |= dict.fromkeys(negations, Spelling(option, negated=True))
    return table | {old: table[new] for old, new in RENAMED.items()}


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a sentence about an unknown word."""
    by_stem = {name.lstrip("-").removeprefix("LLAMA_ARG_"): name for name in known}
    stem = word.lstrip("-").removeprefix("LLAMA_ARG_")
    longer = sorted((name for name in by_stem if name.startswith(f"{stem}-")), key=len)
    close = [stem] if stem in by_stem else longer or difflib.get_close_matches(stem, by_stem)
    return f"; did you mean {by_stem[close[0]]}?" if close else ""
