"""One commit of a repository on the Hugging Face hub: its files, and ranges of their bytes."""

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import BinaryIO, NamedTuple

import huggingface_hub
from huggingface_hub import constants, errors, hf_raise_for_status
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from slotwise.core.errors import StartupError
from slotwise.core.files import require_space
from slotwise.core.progress import progress
from slotwise.models.downloads import UNFINISHED, RepoFolder
from slotwise.models.header import is_cut_short, parts
from slotwise.models.names import Reference

PAUSES = (0, 1, 4)  # seconds before each attempt; they start over whenever bytes have arrived
LONGEST_HEADER = 64 * 2**20
LONGEST_RANGE = 32 * 2**30  # the hub's own client asks for no more than 50 GB over plain HTTP


class HubError(StartupError):
    """The hub is out of reach, or refuses."""


class RemoteFile(NamedTuple):
    size: int
    digest: str  # its SHA-256, or for a small file the shorter hash that git gives it


class Revision:
    def __init__(self, wanted: Reference, token: str | None) -> None:
        self.repo, self._branch, self._token = wanted.repo, wanted.revision, token
        self._folder = RepoFolder.of(wanted.repo)
        self._endpoint = os.environ.get("MODEL_ENDPOINT", "").rstrip("/") or constants.ENDPOINT
        self._files: dict[str, RemoteFile] = {}
        try:
            info = huggingface_hub.HfApi(self._endpoint, token=token).model_info(
                wanted.repo, revision=wanted.revision, timeout=10
            )
        except Exception as error:  # the HTTP client's errors differ between the hub's releases
            raise HubError(_explain(error)) from None
        self.commit = info.sha or ""
        self.names = [file.rfilename for file in info.siblings or ()]
        escapes = any({"/", ".."} & set(PurePosixPath(name).parts) for name in self.names)
        if escapes or not self.commit.isalnum():  # both become paths
            raise HubError("the hub's list of files is malformed")

    def file(self, name: str) -> RemoteFile:
        """Asked for one by one, because mirrors leave sizes and hashes out of the list."""
        if name not in self._files:
            try:
                found = huggingface_hub.get_hf_file_metadata(
                    self._url(name), self._token, endpoint=self._endpoint
                )
            except Exception as error:
                raise self._failure(name, _explain(error)) from None
            if found.size is None or not found.etag or not re.fullmatch(r"[\w-]+", found.etag):
                raise self._failure(name, "the hub gives no size or no hash for it")
            self._files[name] = RemoteFile(found.size, found.etag)
        return self._files[name]

    def download(self, names: list[str]) -> list[Path]:
        """The files, in the cache. Whatever an earlier attempt has fetched is kept."""
        folder = self._folder
        targets = {name: folder.snapshot(self.commit) / name for name in names}
        if self._branch == "main":
            likeliest = [*names, *self.names]
            folder.sweep(lambda digest: any(self.file(n).digest == digest for n in likeliest))
        try:
            missing = [name for name, target in targets.items() if not target.exists()]
            require_space(folder.path, sum(map(self._remaining, missing)))
            for name in missing:
                blob = folder.blob(self.file(name).digest)
                with folder.locked(blob):
                    if not targets[name].exists():  # another process may have held the lock
                        self._fetch(name, blob)
                        folder.link(targets[name], blob.name)
            folder.remember(self._branch, self.commit)
        except OSError as error:
            raise StartupError(f"cannot download to {folder.path}: {error.strerror}") from None
        return list(targets.values())

    def hollow(self, folder: Path, first: str) -> Path:
        """A model as sparse files of headers alone. They load, so keep them out of any cache."""
        for name in (part for part in parts(first) if not (folder / part).exists()):
            size, start = self.file(name).size, bytearray()
            while len(start) < min(size, LONGEST_HEADER) and is_cut_short(start):
                stop = len(start) + min(max(len(start), 2**18), 2**21)
                start += b"".join(self.read(name, len(start), min(stop, size)))
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(start)
            os.truncate(folder / name, size)
        return folder / first

    def read(self, name: str, start: int, stop: int) -> Iterator[bytes]:
        """Bytes of a file as they arrive. A broken connection is taken up where it broke."""
        pauses, problem = list(PAUSES), "the hub ended it early"
        while start < stop:
            if not pauses:
                raise self._failure(name, problem)
            time.sleep(pauses.pop(0))
            try:
                for chunk in self._request(name, start, min(stop, start + LONGEST_RANGE)):
                    start, pauses = start + len(chunk), list(PAUSES)
                    yield chunk
            except Exception as error:
                problem = _explain(error)
                if isinstance(error, errors.HfHubHTTPError) and _is_final(error):
                    pauses = []

    def _url(self, name: str) -> str:
        return huggingface_hub.hf_hub_url(
            self.repo, name, revision=self.commit, endpoint=self._endpoint
        )

    def _failure(self, name: str, problem: str) -> HubError:
        return HubError(f"cannot download {name} from {self.repo}: {problem}")

    def _request(self, name: str, start: int, stop: int) -> Iterator[bytes]:
        headers = build_hf_headers(token=self._token)
        headers |= {"range": f"bytes={start}-{stop - 1}", "accept-encoding": "identity"}
        with huggingface_hub.get_session().stream(
            "GET", self._url(name), headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
        ) as response:
            hf_raise_for_status(response)
            position = start if response.status_code == 206 else 0  # a mirror may ignore the range
            for chunk in response.iter_bytes():
                if wanted := chunk[max(start - position, 0) : stop - position]:
                    yield wanted
                if (position := position + len(chunk)) >= stop:
                    return

    def _remaining(self, name: str) -> int:
        size, digest = self.file(name)
        kept = self._folder.blob(digest), self._folder.blob(digest + UNFINISHED)
        return size - next((path.stat().st_size for path in kept if path.exists()), 0)

    def _fetch(self, name: str, blob: Path) -> None:
        if blob.exists():  # the file is unchanged since an earlier commit
            return
        size, digest = self.file(name)
        partial = blob.with_suffix(UNFINISHED)
        with partial.open("a+b") as file:
            verb = "Resuming" if file.tell() else "Downloading"
            with progress(f"{verb} {name}", size, file.tell()) as advance:
                found = self._complete(name, file, advance)
            os.fsync(file.fileno())
        if len(digest) == len(found) and digest != found:  # a mirror's ETag may be no hash
            partial.unlink()
            raise HubError(f"{name} from {self.repo} arrived damaged; try again")
        partial.replace(blob)

    def _complete(self, name: str, file: BinaryIO, advance: Callable[[int], None]) -> str:
        """Append what `file` lacks, and return the hash of the whole."""
        size, digest = self.file(name)
        whole = hashlib.sha256() if len(digest) == 64 else hashlib.sha1(b"blob %d\0" % size)
        file.seek(0)
        while chunk := file.read(2**20):
            whole.update(chunk)
        for chunk in self.read(name, file.tell(), size):
            file.write(chunk)
            whole.update(chunk)
            advance(len(chunk))
        return whole.hexdigest()


def _is_final(error: errors.HfHubHTTPError) -> bool:
    return error.response.is_client_error and error.response.status_code not in (408, 429)


def _explain(error: BaseException) -> str:
    match error:
        case errors.OfflineModeIsEnabled():
            return "HF_HUB_OFFLINE is set"
        case errors.GatedRepoError():
            return "it is gated: accept its terms on the hub and set HF_TOKEN"
        case errors.RepositoryNotFoundError():
            return "the hub has no such repository (a private one needs HF_TOKEN)"
        case errors.RevisionNotFoundError():
            return "the repository has no such revision"
        case errors.HfHubHTTPError():
            return f"the hub answered {error.response.status_code}"
    reason = str(error).partition("\n")[0] or type(error).__name__
    return f"the hub cannot be reached ({reason})"
