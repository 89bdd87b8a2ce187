"""From a model's flags to settings in which every file is on disk."""

from pathlib import Path

from slotwise.core.settings import Settings
from slotwise.models.source import locate, locate_draft


def located(settings: Settings) -> tuple[Settings, Path]:
    """Also returns the model's first file. It downloads what is missing."""
    path = locate(settings)
    alias = settings.alias or ((settings.hf_repo,) if settings.hf_repo else ())
    found = {"alias": alias, "spec_draft_model": locate_draft(settings)}
    return settings.model_copy(update=found), path
