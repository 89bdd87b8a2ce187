"""Downloaded files, in the layout that the hub's client and llama-server share.

models--USER--MODEL/blobs/HASH              a file's bytes
models--USER--MODEL/snapshots/COMMIT/NAME   a link to them
models--USER--MODEL/refs/BRANCH             the commit that a branch was last seen at
.locks/models--USER--MODEL/HASH.lock        held by whoever writes that blob
"""

import contextlib
import fcntl
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

from slotwise.core.files import cache_home
from slotwise.models.names import Reference

UNFINISHED = ".downloadInProgress"  # as in llama-server, so either resumes what the other began


def roots() -> list[Path]:
    """LLAMA_CACHE if it is set, then the cache of the hub's client."""
    home = _variable("HF_HOME") or cache_home().parent / "huggingface"
    hub = _variable("HF_HUB_CACHE") or _variable("HUGGINGFACE_HUB_CACHE") or home / "hub"
    return list(dict.fromkeys([_variable("LLAMA_CACHE") or hub, hub]))


def _variable(name: str) -> Path | None:
    return Path(os.environ[name]).expanduser() if os.environ.get(name) else None


def converted(repo: str) -> Path:
    """Where the GGUF goes that slotwise makes of a repository that has none."""
    return cache_home() / "models" / f"{repo}-Q8_0.gguf"


def origin(path: Path) -> Reference | None:
    """The exact file on the hub that `path` is a download of."""
    match = re.search(r"/models--([^/]+?)--([^/]+)/snapshots/(\w+)/(.+)", path.as_posix())
    return match and Reference(f"{match[1]}/{match[2]}", "", match[4], match[3])


def files_in(snapshot: Path) -> list[str]:
    return [str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()]


class RepoFolder(NamedTuple):
    path: Path

    @classmethod
    def under(cls, root: Path, repo: str) -> Self:
        return cls(root / f"models--{repo.replace('/', '--')}")

    @classmethod
    def every(cls, repo: str) -> list[Self]:
        return [folder for root in roots() if (folder := cls.under(root, repo)).path.exists()]

    @classmethod
    def of(cls, repo: str) -> Self:
        """The first that exists, or else the one to create."""
        return next(iter(cls.every(repo)), cls.under(roots()[0], repo))

    def snapshot(self, revision: str) -> Path:
        with contextlib.suppress(OSError):  # a commit has no ref
            revision = (self.path / "refs" / revision).read_text().strip()
        return self.path / "snapshots" / revision

    def snapshots(self, revision: str = "main") -> list[Path]:
        """Newest first. For the main branch any will do: a file may be in an older one only."""
        current = self.snapshot(revision)
        found = [path for path in self.path.glob("snapshots/*") if path.is_dir()]
        found.sort(key=lambda path: (path != current, -path.stat().st_mtime))
        return [path for path in found if revision == "main" or path == current]

    def remember(self, revision: str, commit: str) -> None:
        if self.snapshot(revision).name != commit:
            (self.path / "refs").mkdir(exist_ok=True)
            (self.path / "refs" / revision).write_text(commit)

    def blob(self, digest: str) -> Path:
        return self.path / "blobs" / digest

    def link(self, target: Path, digest: str) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # a link whose blob was deleted
        try:
            target.symlink_to(os.path.relpath(self.blob(digest), target.parent))
        except OSError:  # a drive without links, such as exFAT
            self.blob(digest).replace(target)

    @contextlib.contextmanager
    def locked(self, blob: Path, mode: int = 0) -> Iterator[None]:
        locks = self.path.parent / ".locks" / self.path.name
        for folder in blob.parent, locks:
            folder.mkdir(parents=True, exist_ok=True)
        with (locks / f"{blob.name.partition('.')[0]}.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | mode)
            yield

    def unfinished(self) -> list[Path]:
        """The hub's client never resumes its own, which end in .incomplete."""
        return [p for p in self.path.glob("blobs/*") if p.suffix in (UNFINISHED, ".incomplete")]

    def sweep(self, is_current: Callable[[str], bool]) -> None:
        """Remove the unfinished downloads that cannot be resumed, or whose blob is out of date."""
        for path in self.unfinished():
            if path.suffix != UNFINISHED or not is_current(path.stem):
                with contextlib.suppress(OSError):  # busy, or in a cache that is read-only
                    self.discard(path)

    def discard(self, unfinished: Path) -> None:
        """Raises BlockingIOError if the download is under way."""
        with self.locked(unfinished, fcntl.LOCK_NB):
            unfinished.unlink(missing_ok=True)
