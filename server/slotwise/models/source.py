"""From the flags that name a model to a checked file on disk."""

import logging
import re
from pathlib import Path
from typing import Any

from slotwise.core import child
from slotwise.core.errors import StartupError
from slotwise.core.settings import ModelSettings, Settings
from slotwise.models import tq3
from slotwise.models.downloads import origin
from slotwise.models.header import part_paths, read_header
from slotwise.models.names import Companion, Reference

STARTER = "lmstudio-community/Qwen3.5-0.8B-GGUF"
STARTER_FILE = "Qwen3.5-0.8B-Q8_0.gguf"
FALLBACK = "HuggingFaceTB/SmolLM2-360M-Instruct"
REPO_LIKE = r"(https?:/)?(hf\.co/|huggingface\.co/)?\w[\w.-]*/\w[\w.-]*(:[\w-]+)?"
# For each --spec-type, how its file is named on the hub. In llama-server's order of preference.
DRAFTERS: dict[str, Companion] = {
    "draft-mtp": "mtp",
    "draft-dspark": "dspark",
    "draft-dflash": "dflash",
    "draft-dflash2": "dflash",
    "draft-eagle3": "eagle3",
}

log = logging.getLogger(__name__)


def locate(settings: Settings) -> Path:
    """The model's first file, downloaded and converted if need be."""
    if settings.hf_repo:
        path = _model(settings, Reference.parse(settings.hf_repo, settings.hf_file))
    elif settings.hf_file:
        raise StartupError("--hf-file needs --hf-repo")
    elif settings.model:
        path = checked(settings.model)
    else:
        path = _starter(settings)
    header = read_header(path)
    tq3.refuse(path, header)
    _check_overrides(settings, header.metadata)
    _check_biases(settings, header.metadata)
    return path


def locate_draft(settings: Settings, model: Path) -> Path | None:
    """The drafter that is named, or else one of --spec-type's kind beside a model of the hub."""
    kinds = drafter_kinds(settings)
    if wanted := draft_reference(settings):
        found = (fetch(settings, wanted, kind) for kind in kinds)
        return next(filter(None, found), None) or _model(settings, wanted)
    if settings.spec_draft_model:
        return checked(settings.spec_draft_model)
    return locate_companion(settings, model, kinds[0]) if kinds else None


def draft_reference(settings: ModelSettings) -> Reference | None:
    repo = settings.spec_draft_hf
    return Reference.parse(repo, settings.draft_in_repo) if repo else None


def drafter_kinds(settings: ModelSettings) -> list[Companion]:
    """Those to look for on the hub. Unless --spec-type names one, that takes -hfd."""
    if (wanted := draft_reference(settings)) and wanted.file:
        return []
    if settings.named_drafter in DRAFTERS and settings.wants_drafter:
        return [DRAFTERS[settings.named_drafter]]
    is_open = wanted and not settings.named_drafter
    return list(dict.fromkeys(DRAFTERS.values())) if is_open else []


def locate_companion(settings: Settings, model: Path, kind: Companion) -> Path | None:
    """The projector or drafter that the hub has for a located model, from the same commit."""
    wanted = origin(model) if settings.hf_repo or not settings.model else None
    return wanted and fetch(settings, wanted, kind)


def fetch(settings: Settings, wanted: Reference, kind: Companion | None = None) -> Path | None:
    """Download in a child process, which takes its imports and its memory with it when it ends."""
    try:
        path = child.call("slotwise.models.hub", wanted, kind, settings.hf_token, settings.offline)
    except child.Died as status:
        raise StartupError(f"fetching {wanted} ended with status {status}") from None
    return checked(path) if path else None


def checked(path: Path) -> Path:
    """The first file of the model that `path` belongs to, once all its files are found whole."""
    if path.is_dir():
        example = min((file.name for file in path.glob("*.gguf")), default="MODEL.gguf")
        raise StartupError(f"{path} is a folder; name a GGUF file, as in {path / example}")
    if path.suffix != ".gguf" and re.fullmatch(REPO_LIKE, str(path)) and not path.exists():
        name = str(path).replace(":/", "://")  # as it was typed
        raise StartupError(f"there is no file {name}; for a model on the hub, write -hf {name}")
    files = [path]
    if (count := read_header(path).metadata.get("split.count", 0)) > 1:
        files = part_paths(path)
        if len(files) != count:
            raise StartupError(
                f"{path} is one of {count} parts, "
                f"whose names must end like -00001-of-{count:05}.gguf"
            )
        for file in files:
            read_header(file)
    return files[0].absolute()


def _check_overrides(settings: Settings, metadata: dict[str, Any]) -> None:
    """llama.cpp passes over a value of the wrong type, and goes on with the file's."""
    for key, value in settings.override_kv:
        kind = type(metadata.get(key, value))
        if kind not in (type(value), tuple):
            raise StartupError(f"--override-kv {key}: expected {kind.__name__}, as in the model")


def _check_biases(settings: Settings, metadata: dict[str, Any]) -> None:
    size = len(metadata.get("tokenizer.ggml.tokens", ()))
    for token, _ in settings.logit_bias:
        if token >= size:
            raise StartupError(f"--logit-bias: token ids run from 0 to {size - 1}, got {token}")


def _starter(settings: Settings) -> Path:
    try:
        return _model(settings, Reference(STARTER, file=STARTER_FILE))
    except StartupError as error:
        log.warning("the starter model is not available (%s); using %s", error, FALLBACK)
        return _model(settings, Reference(FALLBACK))


def _model(settings: Settings, wanted: Reference) -> Path:
    path = fetch(settings, wanted)
    assert path  # only a companion may be absent
    return path
