"""The models in a folder, by llama-server's rules: each GGUF file, and each subfolder."""

from pathlib import Path
from typing import NamedTuple

from slotwise.core.errors import StartupError
from slotwise.core.text import well_formed
from slotwise.models.header import SPLIT_NAME

_DRAFTERS = ("mtp-", "dflash-", "dspark-")


class ModelFiles(NamedTuple):
    model: Path
    others: list[Path]  # in its subfolder
    projector: Path | None = None  # likewise


def find_models(folder: Path) -> dict[str, ModelFiles]:
    try:
        entries = sorted(filter(_is_visible, folder.iterdir()))
    except OSError as error:
        raise StartupError(f"cannot read {folder}: {error.strerror}") from None
    found = {}
    for entry in entries:
        if entry.is_dir():
            files = sorted(filter(_is_first_part, filter(_is_visible, entry.glob("*"))))
            if model := next(filter(_is_model, files), None):
                projector = next((file for file in files if "mmproj" in file.name), None)
                others = [file for file in files if file not in (model, projector)]
                found[entry.name] = ModelFiles(model, others, projector)
        elif _is_first_part(entry) and _is_model(entry):
            split = SPLIT_NAME.fullmatch(entry.name)
            found[split[1] if split else entry.stem] = ModelFiles(entry, [])
    return found


def _is_visible(path: Path) -> bool:
    """macOS leaves a `._NAME.gguf` beside each file. Only text can name a model."""
    return not path.name.startswith(".") and well_formed(path.name) == path.name


def _is_first_part(path: Path) -> bool:
    split = SPLIT_NAME.fullmatch(path.name)
    return path.suffix.lower() == ".gguf" and not (split and int(split[2]) > 1)


def _is_model(path: Path) -> bool:
    return "mmproj" not in path.name and not path.name.startswith(_DRAFTERS)
