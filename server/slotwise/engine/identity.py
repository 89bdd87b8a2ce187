"""Digests of all that decides the values in cells. Saved ones are used only under the same."""

import hashlib
import os
from pathlib import Path

from slotwise.backend import build
from slotwise.backend.context import Context, rope
from slotwise.core.metadata import hyperparameter
from slotwise.core.settings import ModelSettings
from slotwise.models.drafters import DrafterFile
from slotwise.models.header import part_paths

_SAMPLES, _SAMPLE = 64, 4096  # reading all of a model would take longer than loading it


def model_identity(
    settings: ModelSettings, context: Context, path: Path, drafter: DrafterFile | None
) -> str:
    files = [path, drafter and drafter.path]
    kind = drafter and drafter.kind
    draft_types = settings.spec_draft_type_k, settings.spec_draft_type_v
    if kind and draft_types != (settings.cache_type_k, settings.cache_type_v):
        kind = " ".join([kind, *draft_types])
    metadata = context.model.vocabulary.metadata
    original = hyperparameter(metadata, "rope.scaling.original_context_length", 2**31)
    facts = (
        # Whoever cures gibberish with another build, device or variable must not get it back.
        [_file_identity(it) for it in build.library_files() if it.is_file()],
        (build.cuda_version(), context.model.devices),
        sorted(item for item in os.environ.items() if item[0].startswith("GGML_")),
        [_file_identity(part) for it in files if it for part in part_paths(it)],
        (settings.cache_type_k, settings.cache_type_v, context.flash_attention),
        (settings.rope_scaling, rope(settings), settings.override_kv),
        # Some models switch their RoPE factors when the context outgrows the original one.
        context.n_ctx > int(original),
        kind,
    )
    return _digest(facts)


def projector_identity(settings: ModelSettings, path: Path) -> str:
    facts = (
        _file_identity(path),
        (settings.image_min_tokens, settings.image_max_tokens),
        (settings.mmproj_offload, settings.mmproj_device),
    )
    return _digest(facts)


def _digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _file_identity(path: Path) -> tuple[int, int, str]:
    status, digest = path.stat(), hashlib.sha256()
    with path.open("rb") as file:
        for index in range(_SAMPLES):
            file.seek(index * status.st_size // _SAMPLES)
            digest.update(file.read(_SAMPLE))
    return status.st_size, status.st_mtime_ns, digest.hexdigest()
