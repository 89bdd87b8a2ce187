"""How a setting is declared, and the value types that settings share.

Every type accepts the text of a command line as well as its own JSON or TOML form.
"""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

T = TypeVar("T")

YES = ("on", "enabled", "true", "yes", "1")
NO = ("off", "disabled", "false", "no", "0")


class Flag(NamedTuple):
    help: str
    names: list[str]
    off: list[str]
    env: list[str]
    repeat: bool  # each use adds to a list
    action: bool  # it has no variable and no negation
    operand: str = ""  # what --help calls it, if it is a word without a flag before it


def flag(
    default: Any,
    help: str,
    names: str = "",
    *,
    off: str = "",
    env: str = "",
    repeat: bool = False,
    action: bool = False,
) -> Any:
    """A field that is a flag. `--field-name` and LLAMA_ARG_FIELD_NAME go unsaid.

    A boolean also has `--no-field-name`; `off` gives its other negative spellings.
    """
    field = Field(default)
    field.metadata.append(Flag(help, names.split(), off.split(), env.split(), repeat, action))
    return field


def operand(name: str, help: str, default: Any = ..., *, repeat: bool = False) -> Any:
    """A field that takes the next word that belongs to no flag, or with `repeat` all of them."""
    field = Field(default)
    field.metadata.append(Flag(help, [], [], [], repeat, action=True, operand=name))
    return field


class Section(BaseModel):
    """Settings that are documented together. The docstring is their heading."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        ser_json_inf_nan="constants",
        protected_namespaces=(),
        defer_build=True,
    )


def split(separator: str = ",") -> BeforeValidator:
    """A list may be written as one string."""

    def items(value: Any) -> Any:
        if isinstance(value, int | float):
            return [value]
        if isinstance(value, str):
            value = [value]
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            parts = (part.strip() for item in value for part in item.split(separator))
            return [part for part in parts if part]
        return value

    return BeforeValidator(items)


def meaning(**words: Any) -> BeforeValidator:
    """Words that stand for values."""
    return BeforeValidator(lambda value: words.get(value, value) if type(value) is str else value)


def unset_below(lowest: int) -> AfterValidator:
    """llama-server writes "decide for me" as 0 or -1; here that is None."""
    return AfterValidator(lambda value: None if value is None or value < lowest else value)


def _switch(value: Any) -> Any:
    word = str(value).lower()
    return "on" if word in YES else "off" if word in NO else "auto" if word == "-1" else value


def _json(value: Any) -> Any:
    """A TOML table may hold dates, which become text."""
    try:
        return json.loads(value if isinstance(value, str) else json.dumps(value, default=str))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _expand(path: Path) -> Path:
    if "\0" in str(path):
        raise ValueError("a file's name cannot hold a NUL character")
    try:
        return path.expanduser()
    except RuntimeError:  # a name that merely starts with a tilde
        return path


Int = Annotated[int, Field(ge=-(2**31), lt=2**31)]  # ctypes would wrap a larger one silently
Count = Annotated[int, Field(ge=0, lt=2**31)]
Positive = Annotated[int, Field(gt=0, lt=2**31)]
Limit = Annotated[int, Field(ge=-1, lt=2**31)]  # -1: unlimited
Share = Annotated[float, Field(ge=0, le=1)]
Automatic = Annotated[Limit | None, meaning(auto=None), unset_below(1)]
Switch = Annotated[Literal["on", "off", "auto"], BeforeValidator(_switch)]
FilePath = Annotated[Path, AfterValidator(_expand)]
Listed = Annotated[tuple[T, ...], split()]
ApiKeys = Annotated[Listed[str], Field(repr=False)]
JsonObject = Annotated[dict[str, Any], BeforeValidator(_json)]
