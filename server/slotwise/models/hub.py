"""Fetch a model from the Hugging Face hub, or from its cache when the hub is out of reach.

This runs as a child process, which is sent the arguments of `fetch` and answers with its result.
"""

import contextlib
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub import constants, errors

from slotwise.core import child
from slotwise.core.errors import StartupError
from slotwise.core.files import cache_home, remove_leftover
from slotwise.models import convert
from slotwise.models.header import parts

PREFERRED = ("Q4_K_M", "Q8_0")  # llama-server's choice
SIDECAR = re.compile(r"mmproj|imatrix|^(mtp|eagle3|dflash|dspark)-", re.IGNORECASE)
CONVERTED = re.compile(
    r"(config|tokenizer|tokenizer_config)\.json|chat_template\.jinja|model[^/]*\.safetensors"
)

Download = Callable[[str], Path]


def fetch(name: str, file: str | None, token: str | None, offline: bool) -> Path:
    """The GGUF that `name`, USER/MODEL[:QUANT], and `file` stand for."""
    repo, _, quant = name.partition(":")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo):
        raise StartupError(f"{name} is not a repository's name: write USER/MODEL[:QUANT]")
    converted = cache_home() / "models" / f"{repo}-Q8_0.gguf"
    convertible = not file and quant.upper() in ("", "Q8_0")
    if convertible and converted.exists():
        return converted

    def obtain(names: Sequence[str], download: Download) -> Path:
        if convertible and "config.json" in names and not _models(names):
            convert.check_config(download("config.json"), repo)  # before the large files
            files = [download(name) for name in names if CONVERTED.fullmatch(name)]
            return convert.convert(files[0].parent, converted)
        wanted = parts(choose(repo, names, file, quant))
        if missing := sorted(set(wanted) - set(names)):
            raise StartupError(f"{repo} lacks {missing[0]}")
        first, *_ = map(download, wanted)
        return first

    folder = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
    for path in folder.glob("blobs/*.incomplete"):  # the hub's client resumes none of these
        etag = path.name.partition(".")[0]
        remove_leftover(path, lock=folder.parent / ".locks" / folder.name / f"{etag}.lock")
    problem = "--offline is set"
    if not offline:
        try:
            info = huggingface_hub.model_info(repo, token=token, timeout=10)
        except Exception as error:  # the HTTP client's errors differ between the hub's releases
            problem = _explain(error)
        else:
            names = [sibling.rfilename for sibling in info.siblings or ()]
            return obtain(names, lambda name: _download(repo, name, token))
    # Newest first. A file may be in an older revision only.
    for snapshot in sorted(folder.glob("snapshots/*"), key=lambda path: -path.stat().st_mtime):
        names = [str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()]
        with contextlib.suppress(StartupError):
            return obtain(names, snapshot.joinpath)
    raise StartupError(f"{name} is not downloaded, and {problem}")


def choose(repo: str, names: Sequence[str], file: str | None, quant: str) -> str:
    models = _models(names)
    if file:
        found = [file] if file in names else []
    else:
        tags = [quant] if quant else PREFERRED
        found = [name for tag in tags for name in models if _has_tag(name, tag)]
        found += [] if quant else models
    if found:
        return found[0]
    if not models:
        raise StartupError(f"{repo} has no GGUF file; {convert.ADVICE}")
    shown = ", ".join(models[:30]) + (", ..." if len(models) > 30 else "")
    raise StartupError(f"{repo} has no {file or quant}; it has {shown}")


def _models(names: Sequence[str]) -> list[str]:
    """Each model's first file. Short names come first: Q4_K_M means that before UD-Q4_K_M."""
    firsts = {parts(name)[0] for name in names if name.endswith(".gguf")}
    models = (name for name in firsts if not SIDECAR.search(PurePosixPath(name).name))
    return sorted(models, key=lambda name: (len(name), name))


def _has_tag(name: str, tag: str) -> bool:
    """As a whole word: F16 is not BF16, and Q4_K is not Q4_K_M."""
    return bool(re.search(rf"(^|[-._/]){re.escape(tag)}[-./]", name, re.IGNORECASE))


def _download(repo: str, name: str, token: str | None) -> Path:
    weights = name.endswith((".gguf", ".safetensors"))
    try:
        if weights and not huggingface_hub.try_to_load_from_cache(repo, name):
            print(f"Downloading {name} from {repo}.", file=sys.stderr)  # a log gets no progress bar
        return Path(huggingface_hub.hf_hub_download(repo, name, token=token))
    except Exception as error:
        raise StartupError(f"cannot download {name} from {repo}: {_explain(error)}") from None


def _explain(error: BaseException) -> str:
    match error:
        case errors.OfflineModeIsEnabled():
            return "HF_HUB_OFFLINE is set"
        case errors.GatedRepoError():
            return "it is gated: accept its terms on the hub and set HF_TOKEN"
        case errors.RepositoryNotFoundError():
            return "the hub has no such repository (a private one needs HF_TOKEN)"
        case errors.HfHubHTTPError():
            return f"the hub answered {error.response.status_code}"
        case errors.LocalEntryNotFoundError() if error.__cause__:
            return _explain(error.__cause__)
        case OSError(strerror=str(reason)):
            return reason
    reason = str(error).partition("\n")[0] or type(error).__name__
    return f"the hub cannot be reached ({reason})"


if __name__ == "__main__":
    child.answer(fetch)
