"""Everything a user can set. Flags, variables, config keys and docs/flags.md all come from here.

A field is named after its long flag. None means "not given: decide for me".
"""

from slotwise.core.settings.engine import Cache, Context, Rope, Speculation
from slotwise.core.settings.loading import Devices, Source
from slotwise.core.settings.replies import Chat, Samplers
from slotwise.core.settings.serving import Access, Http, Logs


class Settings(
    Source, Devices, Context, Rope, Cache, Speculation, Samplers, Chat, Http, Access, Logs
):
    """The sections as one flat, frozen record. It reaches the worker as JSON."""
