"""Fetch a model from the Hugging Face hub, or from its cache when the hub is out of reach.

This runs as a child process, which is sent the arguments of `fetch` and answers with its result.
"""

import contextlib
import re
import sys
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from slotwise.core import child
from slotwise.core.errors import StartupError
from slotwise.models import convert, downloads
from slotwise.models.header import parts
from slotwise.models.names import Companion, Reference, choose, choose_companion, first_files
from slotwise.models.remote import HubError, Revision

CHECKPOINT = re.compile(
    r"(config|tokenizer|tokenizer_config)\.json|chat_template\.jinja|model[^/]*\.safetensors"
)

Download = Callable[[list[str]], list[Path]]


def fetch(
    wanted: Reference, kind: Companion | None, token: str | None, offline: bool
) -> Path | None:
    """The model's first file. With a `kind`, that companion of the model, if it has one."""
    if not kind and _may_convert(wanted) and downloads.converted(wanted.repo).exists():
        return downloads.converted(wanted.repo)
    try:
        if offline:
            raise HubError("--offline is set")
        revision = Revision(wanted, token)
    except HubError as error:
        if (cached := _cached(wanted, kind)) or kind:
            return cached
        raise StartupError(f"{wanted} is not downloaded, and {error}") from None
    try:
        return _obtain(wanted, kind, revision.names, revision.download)
    except HubError as error:
        if not (cached := _cached(wanted, kind)):
            raise StartupError(str(error)) from None
        print(f"{error}; using the copy from an earlier revision.", file=sys.stderr)
        return cached


def _cached(wanted: Reference, kind: Companion | None) -> Path | None:
    folders = downloads.RepoFolder.every(wanted.repo)
    for snapshot in (each for folder in folders for each in folder.snapshots(wanted.revision)):
        with contextlib.suppress(StartupError):
            names = downloads.files_in(snapshot)
            if found := _obtain(wanted, kind, names, partial(_within, snapshot)):
                return found
    return None


def _within(snapshot: Path, names: list[str]) -> list[Path]:
    return [snapshot / name for name in names]


def _obtain(
    wanted: Reference, kind: Companion | None, names: Collection[str], download: Download
) -> Path | None:
    if kind:
        first = choose_companion(wanted, names, kind)
    elif first_files(names):
        first = choose(wanted, names)
    elif _may_convert(wanted) and "config.json" in names:
        convert.check_config(download(["config.json"])[0], wanted.repo)  # before the large files
        files = download([name for name in names if CHECKPOINT.fullmatch(name)])
        return convert.convert(files[0].parent, downloads.converted(wanted.repo))
    else:
        raise StartupError(f"{wanted.repo} has no GGUF file; {convert.ADVICE}")
    if first is None:
        return None
    if missing := sorted(set(parts(first)) - set(names)):
        raise StartupError(f"{wanted.repo} lacks {missing[0]}")
    return download(parts(first))[0]


def _may_convert(wanted: Reference) -> bool:
    return not wanted.file and wanted.quant.upper() in ("", "Q8_0")


if __name__ == "__main__":
    child.answer(fetch)
