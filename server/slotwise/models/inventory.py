"""The models that have been downloaded or converted, and removing them.

The hub's cache is shared with other programs, so only what slotwise could have put there counts.
"""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import DeleteCacheStrategy

from slotwise.core.errors import StartupError
from slotwise.models import downloads, names
from slotwise.models.downloads import RepoFolder
from slotwise.models.header import parts
from slotwise.models.hub import CHECKPOINT
from slotwise.models.names import Reference


class Item(NamedTuple):
    name: Reference  # with a quant if it is a model
    file: str
    note: str
    paths: list[Path]

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in {path.resolve() for path in self.paths})


def everything() -> list[Item]:
    folders = (path.name for root in downloads.roots() for path in root.glob("models--*--*"))
    repos = {name.removeprefix("models--").replace("--", "/", 1) for name in folders}
    home = downloads.converted("user/model").parents[1]
    made = (str(path.relative_to(home)) for path in home.glob("*/*-Q8_0.gguf"))
    repos |= {name.removesuffix("-Q8_0.gguf") for name in made}
    return [item for repo in sorted(repos, key=str.lower) for item in _items(repo)]


def matching(wanted: Reference) -> list[Item]:
    """One quant in all its revisions, or without a quant, all of the repository."""
    items = list(_items(wanted.repo))
    if not items:
        raise StartupError(f"{wanted.repo} is not downloaded; `slotwise list` shows what is")
    if not (wanted.quant or wanted.file):
        return items
    file = names.choose(wanted, {item.file for item in items})
    return [item for item in items if item.file == file]


def remove(item: Item) -> None:
    repo, paths = item.name.repo, set(item.paths)
    try:
        for folder in RepoFolder.every(repo):
            _remove_from(folder, {path for path in paths if path.is_relative_to(folder.path)})
        if (converted := downloads.converted(repo)) in paths:
            converted.unlink()
            converted.with_suffix(".lock").unlink(missing_ok=True)
    except BlockingIOError:
        raise StartupError(f"{repo} is being downloaded; stop that first") from None
    except OSError as error:
        raise StartupError(f"cannot remove {error.filename}: {error.strerror}") from None


def _remove_from(folder: RepoFolder, paths: set[Path]) -> None:
    unfinished = paths.intersection(folder.unfinished())
    for path in unfinished:
        folder.discard(path)
    links = paths - unfinished
    kept = {each / name for each in folder.snapshots() for name in downloads.files_in(each)} - links
    blobs = set(map(_blob, links)) - set(map(_blob, kept)) - links
    # The hub's client also frees the files that it shares between repositories.
    none = frozenset[Path]()
    DeleteCacheStrategy(
        0, frozenset(blobs), none, none, none, frozenset(links), folder.path.parent
    ).execute()
    if paths and not kept and not any(folder.path.glob("blobs/*")):
        shutil.rmtree(folder.path)


def _blob(link: Path) -> Path:
    """Not resolved, because a blob may be a link too."""
    if not link.is_symlink():
        return link
    folder = next(parent.parent for parent in link.parents if parent.name == "snapshots")
    return RepoFolder(folder).blob(link.readlink().name)


def _items(repo: str) -> Iterator[Item]:
    converted = downloads.converted(repo)
    if converted.exists():
        yield Item(Reference(repo, "Q8_0"), converted.name, "converted", [converted])
    for folder in RepoFolder.every(repo):
        files = {snapshot: downloads.files_in(snapshot) for snapshot in folder.snapshots()}
        known = {name for listed in files.values() for name in listed}
        for first in names.first_files(known):
            yield _gguf(repo, first, files, known)
        sources = [s / name for s in files for name in files[s] if CHECKPOINT.fullmatch(name)]
        if sources and converted.exists():
            yield Item(Reference(repo), "*.safetensors", "no longer needed", sources)
        if begun := [path for path in folder.unfinished() if path.suffix == downloads.UNFINISHED]:
            yield Item(Reference(repo), "-", "unfinished", begun)


def _gguf(repo: str, first: str, files: dict[Path, list[str]], known: set[str]) -> Item:
    paths = [each / name for each in files for name in parts(first) if name in files[each]]
    notes = [names.companion_kind(first), None if known >= set(parts(first)) else "lacks parts"]
    if len({path.resolve() for path in paths}) > len(parts(first)):
        notes.append("several revisions")
    quant = names.tag(first, known) if first in names.models(known) else ""
    return Item(Reference(repo, quant), first, ", ".join(filter(None, notes)), paths)
