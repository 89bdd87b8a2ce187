"""From a model's flags to settings in which every file is on disk."""

import logging
from pathlib import Path

from slotwise.core.errors import StartupError
from slotwise.core.settings import Settings
from slotwise.models.header import read_header
from slotwise.models.source import checked, locate, locate_companion, locate_draft

log = logging.getLogger(__name__)


def located(settings: Settings) -> tuple[Settings, Path]:
    """Also returns the model's first file. It downloads what is missing."""
    path = locate(settings)
    if read_header(path).metadata.get("general.type") == "adapter":
        raise StartupError(f"{path} is an adapter; pass it to --lora, and its base model to -m")
    if settings.media_path and not settings.media_path.is_dir():
        raise StartupError(f"--media-path: {settings.media_path} is not a folder")
    alias = settings.alias or ((settings.hf_repo,) if settings.hf_repo else ())
    found = {"alias": alias, "spec_draft_model": locate_draft(settings, path)}
    found["mmproj"] = locate_projector(settings, path)
    # An updated field counts as one that the user gave, and could get a note.
    changed = {field: value for field, value in found.items() if value != getattr(settings, field)}
    return settings.model_copy(update=changed), path


def locate_projector(settings: Settings, model: Path) -> Path | None:
    if not settings.mmproj_auto or settings.embeddings or settings.reranking:
        return None
    given = settings.mmproj
    path = checked(given) if given else locate_companion(settings, model, "mmproj")
    if not path or read_header(path).metadata.get("clip.has_vision_encoder"):
        return path
    if given:
        raise StartupError(f"--mmproj: {given} is not a projector for images")
    log.warning("%s is not used: it is not a projector for images", path.name)
    return None
