"""The models in a folder, by llama-server's rules: each GGUF file, and each subfolder."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from slotwise.core.errors import StartupError
from slotwise.core.text import well_formed
from slotwise.models.header import SPLIT_NAME
from slotwise.models.names import companion_kind


class ModelFiles(NamedTuple):
    model: Path
    projector: Path | None = None  # these three from its subfolder
    drafter: Path | None = None
    others: tuple[Path, ...] = ()


def find_models(folder: Path) -> dict[str, ModelFiles]:
    try:
        entries = sorted(filter(_is_visible, folder.iterdir()))
    except OSError as error:
        raise StartupError(f"cannot read {folder}: {error.strerror}") from None
    found = {}
    for entry in entries:
        if entry.is_dir():
            if files := _subfolder(entry):
                found[entry.name] = files
        elif _is_first_part(entry) and not companion_kind(entry.name):
            split = SPLIT_NAME.fullmatch(entry.name)
            found[split[1] if split else entry.stem] = ModelFiles(entry)
    return found


def _subfolder(folder: Path) -> ModelFiles | None:
    files = sorted(filter(_is_first_part, filter(_is_visible, folder.glob("*"))))
    kinds = {file: companion_kind(file.name) for file in files}
    model = max((file for file in files if not kinds[file]), key=_bulk, default=None)
    projector = next((file for file in files if kinds[file] == "mmproj"), None)
    drafter = next((file for file in files if kinds[file] not in (None, "mmproj")), None)
    others = tuple(file for file in files if file not in (model, projector, drafter))
    return ModelFiles(model, projector, drafter, others) if model else None


def _bulk(path: Path) -> tuple[bool, int]:
    """A model is larger than an adapter or an importance matrix, unless it comes in parts."""
    with suppress(OSError):
        return bool(SPLIT_NAME.fullmatch(path.name)), path.stat().st_size
    return False, 0


def _is_visible(path: Path) -> bool:
    """macOS leaves a `._NAME.gguf` beside each file. Only text can name a model."""
    return not path.name.startswith(".") and well_formed(path.name) == path.name


def _is_first_part(path: Path) -> bool:
    split = SPLIT_NAME.fullmatch(path.name)
    return path.suffix.lower() == ".gguf" and not (split and int(split[2]) > 1)
