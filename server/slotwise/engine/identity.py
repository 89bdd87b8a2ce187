"""Fingerprints that say when saved cells, or saved token ids, mean the same as they did."""

import hashlib
from importlib.metadata import version
from pathlib import Path

from slotwise.backend.context import Context, rope
from slotwise.backend.vocabulary import Vocabulary
from slotwise.core.settings import Settings
from slotwise.models.header import parts

_SAMPLES, _SAMPLE = 64, 4096  # reading all of a model would take longer than loading it


def of_cells(settings: Settings, context: Context, path: Path, drafter: str | None) -> str:
    draft = settings.spec_draft_model if drafter == "model" else None
    metadata = context.model.vocabulary.metadata
    architecture = metadata["general.architecture"]
    facts: tuple[object, ...] = (
        version("llama-cpp-python"),
        [
            _of_file(each.with_name(name))
            for each in (path, draft)
            if each
            for name in parts(each.name)
        ],
        (settings.cache_type_k, settings.cache_type_v, context.flash_attention),
        (settings.rope_scaling, rope(settings), settings.override_kv),
        # Some models switch their RoPE factors when the context outgrows the original one.
        context.n_ctx
        > int(metadata.get(f"{architecture}.rope.scaling.original_context_length", 2**31)),
        drafter,
    )
    if context.model.n_swa:  # cells that were saved without `Memory.longest_call` may be wrong
        facts += ("single passes",)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def of_vocabulary(vocabulary: Vocabulary) -> str:
    """Part of the saved slots' format: it must give the same result in every release."""
    step = max(1, vocabulary.size // 1024)
    pieces = [vocabulary.piece(token) for token in range(0, vocabulary.size, step)]
    return hashlib.sha256(b"\0".join([b"%d" % vocabulary.size, *pieces])).hexdigest()[:32]


def _of_file(path: Path) -> tuple[int, int, str]:
    status, digest = path.stat(), hashlib.sha256()
    with path.open("rb") as file:
        for index in range(_SAMPLES):
            file.seek(index * status.st_size // _SAMPLES)
            digest.update(file.read(_SAMPLE))
    return status.st_size, status.st_mtime_ns, digest.hexdigest()
