"""Turn flags, variables and config files into validated settings, and notes for the user."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar, cast

from pydantic import ValidationError
from pydantic_core import from_json, to_json

from slotwise.cli.options import GeneralFlags, Option, flags, operands, options, variables
from slotwise.cli.precedence import Layer, no_effect, notes_on_overruled, overlay
from slotwise.cli.sources import FlagUse, from_config, from_environment, from_words
from slotwise.cli.unsupported import RENAMED, UnsupportedFlag
from slotwise.core.errors import StartupError
from slotwise.core.settings import Settings
from slotwise.core.settings.flag import Section

S = TypeVar("S", bound=Section)

ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "'": "'", '"': '"', "\\": "\\"}


class ParsedFlags(NamedTuple, Generic[S]):
    settings: S
    general: GeneralFlags
    notes: list[str]  # about flags that have no effect, or a bad one
    layer: Layer  # all that was given
    typed: set[str]  # the fields of the command line


def parse(model: type[S], words: Sequence[str], environment: Mapping[str, str]) -> ParsedFlags[S]:
    table = flags(model)
    notes: list[str] = []
    outdated = {old for old, new in RENAMED.items() if environment.get(new)}  # the new name wins
    current = {name: value for name, value in environment.items() if name not in outdated}
    exported = layer_of(from_environment(current, variables(model)), notes)
    typed = layer_of(from_words(words, table, operands(model)), notes)
    for uses in (typed.get("model", []), typed.get("hf_repo", [])):
        if len({use.value for use in uses}) > 1:
            notes.append(f"{uses[-1].where} is given several times, and only the last counts")
    # As in llama-server, a list given in both places holds both: no API key is dropped.
    direct = overlay(exported, {field: exported.get(field, []) + typed[field] for field in typed})
    general = validate(GeneralFlags, direct)
    if general.help or general.version:  # which need no operand
        return ParsedFlags(cast(S, model.model_construct()), general, [], direct, set(typed))
    if general.escape:
        for field in direct.keys() & {"reverse_prompt", "dry_sequence_breakers"}:
            direct[field] = [_unescaped(use) for use in direct[field]]
    merged: Layer = {}
    for name in general.config:
        merged = overlay(merged, layer_of(from_config(name, table), notes))
    merged = overlay(merged, direct)
    # Variables get no note: a container image sets them for the server, whichever command is run.
    only_exported = exported.keys() - typed.keys()
    if unused := merged.keys() - {*only_exported, *model.model_fields, *GeneralFlags.model_fields}:
        notes.append(no_effect(unused, "in this command"))
    command_flags, more = settle(model, merged)
    return ParsedFlags(
        command_flags, validate(GeneralFlags, merged), notes + more, merged, set(typed)
    )


def settle(model: type[S], merged: Layer) -> tuple[S, list[str]]:
    """The settings that all sources come to, and notes on them."""
    general, notes = validate(GeneralFlags, merged), list[str]()
    if general.spec_default:
        use = merged["spec_default"][-1]._replace(value="ngram-mod")
        merged = merged | {"spec_type": [*merged.get("spec_type", ()), use]}
    command_flags = validate(model, merged)
    if not general.jinja:
        notes.append("--no-jinja has no effect: templates are always Jinja")
    if any(not str(use.value).strip(", ") for use in merged.get("api_key", ())):
        notes.append("an empty --api-key is no key")
    settings = Settings.of(command_flags)
    _check_encodable(settings, merged)
    notes += notes_on_overruled(settings)
    threads, cpus = max(settings.n_threads, settings.n_threads_batch), os.cpu_count()
    if cpus and threads > cpus:  # as in a line that was copied from a larger machine
        notes.append(f"{threads} threads on {cpus} CPUs will be very slow; ask for fewer")
    return command_flags, notes


def layer_of(uses: Iterable[FlagUse], notes: list[str]) -> Layer:
    """Settings by field. Any other flag of llama-server's is refused, or added to `notes`."""
    layer: Layer = {}
    for use in uses:
        match use.option:
            case Option(field=field):
                layer.setdefault(field, []).append(use)
            case UnsupportedFlag(takes_value=False) if not use.value:
                pass  # a switch that is off asks for nothing
            case UnsupportedFlag(refused=True, reason=reason):
                raise StartupError(f"{use.where} is not supported: {reason}")
            case UnsupportedFlag(reason=reason):
                notes.append(f"{use.where} has no effect: {reason}")
    return layer


def _unescaped(use: FlagUse) -> FlagUse:
    return use._replace(value=re.sub(r"\\(.)", lambda m: ESCAPES.get(m[1], m[0]), use.value))


def validate(model: type[S], layer: Layer) -> S:
    given = {option.field: option for option in options(model) if option.field in layer}
    values = {field: _value(option, layer[field]) for field, option in given.items()}
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
    reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if not problem["loc"]:
        raise StartupError(reason)
    field = str(problem["loc"][0])
    if field not in given:
        (name,) = (option.name for option in options(model) if option.field == field)
        raise StartupError(f"{name} is required")
    shown = f" {problem['input']!r:.80}" if given[field].info.repr else ""  # never a key
    raise StartupError(f"{layer[field][-1].where}{shown}: {reason}")


def _check_encodable(settings: Settings, layer: Layer) -> None:
    """The worker gets its settings as JSON."""
    for field in sorted(layer.keys() & Settings.model_fields):
        try:
            from_json(to_json(getattr(settings, field)))
        except ValueError:
            where = layer[field][-1].where
            raise StartupError(f"{where}: it is not UTF-8 text, or is nested too deeply") from None


def _value(option: Option, uses: list[FlagUse]) -> Any:
    if not option.flag.repeat:
        return uses[-1].value
    lists = (use.value if isinstance(use.value, list) else [use.value] for use in uses)
    return [item for items in lists for item in items]
