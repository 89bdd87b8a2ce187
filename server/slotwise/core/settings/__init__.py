"""Everything a user can set. Flags, variables, config keys and docs/flags.md all come from here.

A field is named after its long flag. None means "not given: decide for me".
"""

from collections.abc import Set
from typing import Self

from slotwise.core.settings.adapters import Lora
from slotwise.core.settings.engine import (
    CacheSettings,
    ContextSettings,
    Devices,
    Rope,
    Source,
    SpeculationSettings,
)
from slotwise.core.settings.flag import Section
from slotwise.core.settings.images import Images
from slotwise.core.settings.replies import Chat, Samplers
from slotwise.core.settings.serving import Access, Http, Logs, Models


class ModelSettings(
    Source,
    Devices,
    ContextSettings,
    Rope,
    CacheSettings,
    SpeculationSettings,
    Images,
    Lora,
    Samplers,
    Chat,
):
    """What belongs to one served model."""


class ServerSettings(Models, Http, Access, Logs):
    """What belongs to the server, whichever model it serves."""


# pydantic's mypy plugin takes its own model_construct methods in the two bases for a conflict.
class Settings(ModelSettings, ServerSettings):  # type: ignore[misc, unused-ignore]
    """All sections as one flat, frozen record, as the command line gives them."""

    @classmethod
    def of(cls, part: Section, without: Set[str] = frozenset()) -> Self:
        """The settings among a command's flags, with defaults for the rest."""
        given = (part.model_fields_set - without) & cls.model_fields.keys()
        return cls.model_validate({field: getattr(part, field) for field in given})
