"""How people name a model on the hub, and which of a repository's files a name stands for."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import Literal, NamedTuple, Self, get_args
from urllib.parse import unquote

from slotwise.core.errors import StartupError
from slotwise.models.header import SPLIT_NAME, parts

# Files that go with a model: its projector for images, and the kinds of drafter.
Companion = Literal["mmproj", "mtp", "dflash", "eagle3", "dspark"]

PREFERRED = ("Q4_K_M", "Q8_0")  # llama-server's choice
_NAME = re.compile(
    r"""(hf://|(https?://)?(www\.)?(huggingface|hf)\.co/)?
    (?P<repo>\w[\w.-]*/\w[\w.-]*)
    (:(?P<quant>[^?]*) | /(tree|blob|resolve)/(?P<revision>\w[\w.-]*)(/(?P<path>[^?]*))? | /)?
    (\?show_file_info=(?P<shown>[^&]*).* | \?.*)?""",
    re.VERBOSE,
)


class Reference(NamedTuple):
    repo: str
    quant: str = ""
    file: str | None = None
    revision: str = "main"

    @classmethod
    def parse(cls, name: str, file: str | None = None) -> Self:
        """From USER/MODEL[:QUANT], or the address of a repository, folder or file on the hub."""
        if not (match := _NAME.fullmatch(name.strip())):
            raise StartupError(f"{name} is not a repository's name: write USER/MODEL[:QUANT]")
        path = unquote(match["shown"] or match["path"] or "").strip("/")
        quant, named = ("", path) if path.endswith(".gguf") else (match["quant"] or path, None)
        return cls(match["repo"], quant, file or named, match["revision"] or "main")

    def __str__(self) -> str:
        return f"{self.repo}:{self.quant}" if self.quant else self.repo


def choose(wanted: Reference, names: Collection[str]) -> str:
    """The model's first file."""
    if wanted.file and wanted.file in names:
        return parts(wanted.file)[0]
    available = models(names)
    tags = [wanted.quant] if wanted.quant else PREFERRED
    found = [name for tag in tags for name in available if _has_tag(name, tag)]
    found += [] if wanted.quant else available
    if found and not wanted.file:
        return found[0]
    shown = ", ".join(available[:30]) + (", ..." if len(available) > 30 else "")
    missing = wanted.file or wanted.quant or "model"
    raise StartupError(f"{wanted.repo} has no {missing}; it has {shown or 'no GGUF model'}")


def choose_companion(wanted: Reference, names: Collection[str], kind: Companion) -> str | None:
    """As llama-server does: from the model's folder or the nearest above, at the nearest width."""
    model = wanted.file or f"{wanted.quant or PREFERRED[0]}.gguf"
    folders = PurePosixPath(model).parents

    def distance(name: str) -> tuple[int, bool, int, str]:
        other_quant = kind != "mmproj" and _quant(name) != _quant(model)
        width = abs(_bits(name) - _bits(model))
        return folders.index(PurePosixPath(name).parent), other_quant, width, name

    found = [name for name in first_files(names) if companion_kind(name) == kind]
    near = (name for name in found if PurePosixPath(name).parent in folders)
    return min(near, key=distance, default=None)


def companion_kind(name: str) -> Companion | None:
    """A model may well have "mtp" in its name, so a drafter's has to start with its kind."""
    base = PurePosixPath(name).name.lower()
    if "mmproj" in base:
        return "mmproj"
    kinds: tuple[Companion, ...] = get_args(Companion)
    return next((kind for kind in kinds if base.startswith(f"{kind}-")), None)


def first_files(names: Collection[str]) -> list[str]:
    """Short names come first: Q4_K_M means that before UD-Q4_K_M."""
    firsts = {parts(name)[0] for name in names if name.endswith(".gguf")}
    return sorted(firsts, key=lambda name: (len(name), name))


def models(names: Collection[str]) -> list[str]:
    """Each model's first file."""
    return [
        name
        for name in first_files(names)
        if not companion_kind(name) and "imatrix" not in PurePosixPath(name).name.lower()
    ]


def tag(name: str, names: Collection[str]) -> str:
    """What to write after the colon for this model: the shortest end of its name that picks it."""
    stem, others = _stem(name), models(names)
    starts = [match.end() for match in re.finditer(r"(?<!UD)[-./]", stem)]
    for ending in (stem[start:] for start in reversed(starts)):
        if next((other for other in others if _has_tag(other, ending)), None) == name:
            return ending
    return stem


def _has_tag(name: str, tag: str) -> bool:
    """As a whole word: F16 is not BF16, and Q4_K is not Q4_K_M."""
    return bool(re.search(rf"(^|[-._/]){re.escape(tag)}[-./]", name, re.IGNORECASE))


def _stem(name: str) -> str:
    split = SPLIT_NAME.fullmatch(name)
    return split[1] if split else name.removesuffix(".gguf")


def _quant(name: str) -> str:
    return re.split(r"[-./]", _stem(name))[-1].upper()


def _bits(name: str) -> int:
    digits = re.search(r"\d+", _quant(name))
    return int(digits[0]) if digits else 0
