"""A router's models, from its flags, --models-dir and --models-preset.

A model's settings are, from the weakest: the server's config files and variables, the preset's
[*], the model's own section, and the server's command line.
"""

import logging
import re
from pathlib import Path
from typing import Annotated

from pydantic import Field

from slotwise.cli.options import flags, options, variables
from slotwise.cli.parse import ParsedFlags, layer_of, settle, validate
from slotwise.cli.precedence import Layer, no_effect, overlay
from slotwise.cli.presets import ALL, Entry, Preset, read_preset
from slotwise.cli.sources import FlagUse, from_config, from_key, keys_of
from slotwise.core.catalogue import ModelSpec, SpecSource
from slotwise.core.errors import StartupError
from slotwise.core.settings import ServerSettings, Settings
from slotwise.core.settings.engine import CacheSettings
from slotwise.core.settings.flag import Section, flag
from slotwise.models.folder import find_models

log = logging.getLogger(__name__)

# Among the server's own flags, these belong to the model that -m or -hf names, and to no other.
_OF_ONE_MODEL = {
    "model",
    "hf_repo",
    "hf_file",
    "alias",
    "tags",
    "spec_draft_model",
    "spec_draft_hf",
    "mmproj",
    "lora",
}
_REPOSITORY = re.compile(r"[\w.-]+/[\w.-]+(:[\w.-]+)?")


class SectionFlags(Section):
    """Keys that only a preset file has."""

    load_on_startup: bool = flag(False, "Load it when the server starts.")
    stop_timeout: Annotated[float, Field(ge=0)] = flag(10, "Seconds for replies at an unload.")
    dedup_cache_models: bool = flag(False, "Downloads are never listed, so this always holds.")


def catalogue(server: ParsedFlags[Settings]) -> list[ModelSpec]:
    settings, notes = server.settings, list[str]()
    preset = read_preset(settings.models_preset) if settings.models_preset else Preset({}, Path())
    sections = {name: _layer(it, preset.folder, notes) for name, it in preset.sections.items()}
    for_all = sections.pop(ALL, {})
    for section in sections.values():
        _drop_disk_budget(section, notes)
    common = {field: uses for field, uses in server.layer.items() if field not in _OF_ONE_MODEL}
    typed = {field: uses for field, uses in common.items() if field in server.typed}
    specs = []
    for name, (source, files) in _sources(server, list(sections), notes).items():
        section = sections.get(name, {})
        layer = overlay(overlay(overlay(overlay(common, for_all), files), section), typed)
        if not layer.keys() & {"model", "hf_repo"}:
            notes.append(f"[{name}] is left out: it has no model key, and no file has its name")
            continue
        own = validate(SectionFlags, layer)
        layer = {field: uses for field, uses in layer.items() if field not in vars(own)}
        model, own_notes = settle(Settings, layer)
        notes += [f"[{name}] {note}" for note in own_notes if note not in server.notes]
        names = {"alias": tuple(dict.fromkeys([name, *model.alias]))}
        shares_ram = "cache_ram" in typed or "cache_ram" not in section
        model = model.model_copy(update=names | {"api_key": (), "api_key_file": None})
        specs.append(
            ModelSpec(name, model, source, own.load_on_startup, own.stop_timeout, shares_ram)
        )
    _check(specs, settings.models_max)
    for note in notes:
        log.warning("%s", note)
    return specs


def _sources(
    server: ParsedFlags[Settings], sections: list[str], notes: list[str]
) -> dict[str, tuple[SpecSource, Layer]]:
    """Each model's name and files, in the order of the list: -m, the sections, the folder."""
    settings, found = server.settings, dict[str, tuple[SpecSource, Layer]]()
    for name in sections:
        is_download = _REPOSITORY.fullmatch(name)
        found[name] = "preset", _given(f"[{name}]", hf_repo=name) if is_download else {}
    for name, files in find_models(settings.models_dir).items() if settings.models_dir else ():
        paths = {"model": files.model, "mmproj": files.projector, "spec_draft_model": files.drafter}
        found[name] = "models_dir", _given(str(files.model), **paths)
        notes += [f"{file} is used only if a model's section names it" for file in files.others]
    own = {field: uses for field, uses in server.layer.items() if field in _OF_ONE_MODEL}
    if settings.hf_repo or settings.model:
        file = settings.model and settings.model.name.removesuffix(".gguf")
        name = settings.alias[0] if settings.alias else settings.hf_repo or str(file)
        found.pop(name, None)
        return {name: ("flags", own), **found}
    if own:
        notes.append(no_effect(own, "without -m or -hf; a model's section can have such flags"))
    return found


def _given(where: str, **values: object) -> Layer:
    known = {option.field: option for option in options(Settings)}
    return {
        field: [FlagUse(known[field], value, where)] for field, value in values.items() if value
    }


def _layer(entries: list[Entry], folder: Path, notes: list[str]) -> Layer:
    """Of a key that is repeated, the last counts. `config` names a file that lies beneath."""
    table = flags(SectionFlags)
    keys = keys_of(table) | {name.replace("_", "-"): it for name, it in variables(Settings).items()}
    beneath: Layer = {}
    uses = {}
    for key, value, where in entries:
        if key in ("config", "preset"):
            name = str(folder / value) if (folder / str(value)).is_file() else str(value)
            beneath = overlay(beneath, layer_of(from_config(name, table), notes))
        elif value == "":
            notes.append(f"{where} has no effect: it has no value")
        else:
            uses[key] = from_key(key, value, where, keys, folder)
    layer = overlay(beneath, layer_of(uses.values(), notes))
    for field in layer.keys() & ServerSettings.model_fields:
        notes.append(f"{layer.pop(field)[-1].where} has no effect: it is a flag of the server")
    return layer


def _drop_disk_budget(section: Layer, notes: list[str]) -> None:
    """A worker holds its whole folder to its budget, and would erase the other models' prompts."""
    own = validate(CacheSettings, section)
    if own.cache_disk and not own.cache_dir:
        where = section.pop("cache_disk")[-1].where
        notes.append(f"{where} has no effect without cache-dir: all models share the folder")


def _check(specs: list[ModelSpec], most: int) -> None:
    owners: dict[str, str] = {}
    for spec in specs:
        for alias in spec.settings.alias:
            if owners.setdefault(alias, spec.name) != spec.name:
                raise StartupError(f"{owners[alias]} and {spec.name} are both named {alias}")
    if 0 < most < (count := sum(spec.load_on_startup for spec in specs)):
        raise StartupError(f"{count} models have load-on-startup, but --models-max is {most}")
