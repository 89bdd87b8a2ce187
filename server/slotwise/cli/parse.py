"""Merge what the user wrote into settings. Flags beat variables, which beat config files."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from pydantic import ValidationError

from slotwise.cli.foreign import Foreign
from slotwise.cli.notes import about, no_effect
from slotwise.cli.options import General, Option, flags, long_flag, options, variables
from slotwise.cli.sources import Given, from_config, from_environment, from_words
from slotwise.core.errors import StartupError
from slotwise.core.settings import Settings
from slotwise.core.settings.flag import Section

S = TypeVar("S", bound=Section)

# Ways to say one thing. Any of them replaces them all in a weaker place.
ALTERNATIVES = (
    {"model", "hf_repo"},
    {"spec_draft_model", "spec_draft_hf"},
    {"cpu_moe", "n_cpu_moe"},
    {"load_mode", "mmap"},
    {"load_mode", "mlock"},
    {"chat_template", "chat_template_file"},
    {"grammar", "grammar_file", "json_schema", "json_schema_file"},
    {"rope_scale", "rope_freq_scale"},
)
ESCAPED = ("reverse_prompt", "dry_sequence_breakers")
ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "'": "'", '"': '"', "\\": "\\"}

Uses = dict[str, list[Given]]  # by field


class Parsed(NamedTuple, Generic[S]):
    settings: S
    general: General
    notes: list[str]  # about flags that have no effect, or a bad one


def parse(model: type[S], words: Sequence[str], environment: Mapping[str, str]) -> Parsed[S]:
    table = flags(model)
    notes: list[str] = []
    exported = _sort(from_environment(environment, variables(model)), notes)
    typed = _sort(from_words(words, table), notes)
    # As in llama-server, a list given in both places holds both: no API key is dropped.
    direct = _over(exported, typed)
    direct |= {field: exported[field] + typed[field] for field in exported.keys() & typed.keys()}
    general = _validate(General, direct)
    if general.escape:
        direct |= {field: _unescape(direct[field]) for field in ESCAPED if field in direct}
    uses: Uses = {}
    for name in general.config:
        uses = _over(uses, _sort(from_config(name, table), notes))
    uses = _over(uses, direct)
    general = _validate(General, uses)
    if general.spec_default:
        use = uses["spec_default"][-1]._replace(value="ngram-mod")
        uses["spec_type"] = [*uses.get("spec_type", ()), use]
    # Variables are left out: an image sets them for the server, whichever command is run.
    written = uses.keys() - (exported.keys() - typed.keys())
    if unused := written - model.model_fields.keys() - General.model_fields.keys():
        notes.append(no_effect(unused, "in this command"))
    if not general.jinja:
        notes.append("--no-jinja has no effect: templates are always Jinja")
    if any(not str(use.value).strip(", ") for use in uses.get("api_key", ())):
        notes.append("an empty --api-key is no key")
    settings = _validate(model, uses)
    return Parsed(settings, general, [*notes, *about(Settings.of(settings))])


def _sort(givens: Iterable[Given], notes: list[str]) -> Uses:
    uses: Uses = {}
    for given in givens:
        match given.option:
            case Option(field=field):
                uses.setdefault(field, []).append(given)
            case Foreign(arity=0) if not given.value:
                pass
            case Foreign(refused=True, reason=reason):
                raise StartupError(f"{given.where} is not supported: {reason}")
            case Foreign(reason=reason):
                notes.append(f"{given.where} has no effect: {reason}")
    return uses


def _over(weak: Uses, strong: Uses) -> Uses:
    replaced = {field for ways in ALTERNATIVES if strong.keys() & ways for field in ways}
    if "hf_repo" in replaced:
        replaced.add("hf_file")
    return {field: uses for field, uses in weak.items() if field not in replaced} | strong


def _unescape(uses: list[Given]) -> list[Given]:
    def character(match: re.Match[str]) -> str:
        return ESCAPES.get(match[1], match[0])

    return [use._replace(value=re.sub(r"\\(.)", character, use.value)) for use in uses]


def _validate(model: type[S], uses: Uses) -> S:
    known = {option.field: option for option in options(model) if option.field in uses}
    values = {field: _value(option, uses[field]) for field, option in known.items()}
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
    reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if not problem["loc"]:
        raise StartupError(reason)
    field = str(problem["loc"][0])
    if field not in known:
        raise StartupError(f"{long_flag(field)} is required")
    shown = f" {problem['input']!r:.80}" if known[field].info.repr else ""
    raise StartupError(f"{uses[field][-1].where}{shown}: {reason}")


def _value(option: Option, uses: list[Given]) -> Any:
    if not option.flag.repeat:
        return uses[-1].value
    lists = (use.value if isinstance(use.value, list) else [use.value] for use in uses)
    return [item for items in lists for item in items]
