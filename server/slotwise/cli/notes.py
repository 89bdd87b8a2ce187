"""Notes on settings that are valid, but will not do what their user expects."""

import os
from collections.abc import Iterable, Iterator

from slotwise.cli.options import long_flag
from slotwise.core.settings import Settings
from slotwise.core.settings.engine import Cache, Speculation
from slotwise.core.settings.replies import Samplers

# What a command that computes one sequence of its own has no use for.
SERVING = {"ctx_size", "parallel", "cont_batching", "kv_unified", "embeddings", "pooling"}
SERVING |= {"sleep_idle_seconds", "hang_seconds", "alias", "tags"}
# What a server of embeddings has no use for.
GENERATING = {*Samplers.model_fields, *Speculation.model_fields, *Cache.model_fields}
GENERATING |= {"parallel", "cont_batching", "kv_unified", "batch_size", "warmup"}
GENERATING |= {"fit", "fit_target", "fit_ctx"}


def no_effect(fields: Iterable[str], circumstance: str) -> str:
    names = sorted(map(long_flag, fields))
    return f"{', '.join(names)} {'have' if names[1:] else 'has'} no effect {circumstance}"


def about(settings: Settings) -> Iterator[str]:
    unnoted = set(settings.model_fields_set)
    for fields, circumstance in _overruled(settings):
        if given := unnoted & fields:
            unnoted -= given
            yield no_effect(given, circumstance)
    if "none" in settings.spec_type and len(set(settings.spec_type)) > 1:
        yield f"--spec-type {','.join(settings.spec_type)} drafts nothing: none wins over the rest"
    threads, cpus = max(settings.n_threads, settings.n_threads_batch), os.cpu_count()
    if cpus and threads > cpus:  # as in a line that was copied from a larger machine
        yield f"{threads} threads on {cpus} CPUs will be very slow; ask for fewer"


def _overruled(settings: Settings) -> Iterator[tuple[set[str], str]]:
    """The fields that other settings leave without a use."""
    if settings.embeddings:
        yield GENERATING, "with --embeddings"
    else:
        yield {"pooling"}, "without --embeddings"
    for winner, losers in (
        ("hf_repo", {"model"}),
        ("spec_draft_hf", {"spec_draft_model"}),
        ("cpu_moe", {"n_cpu_moe"}),
        ("load_mode", {"mmap", "mlock"}),
        ("chat_template_file", {"chat_template"}),
        ("rope_scale", {"rope_freq_scale"}),
    ):
        if getattr(settings, winner):
            yield losers, f"beside {long_flag(winner)}"
    if settings.fit == "off":
        yield {"fit_target", "fit_ctx"}, "with --fit off"
    if settings.cache_disk == 0:
        yield {"cache_dir"}, "with --cache-disk 0"
    drafters, placement = set(settings.spec_type), {"spec_draft_ngl", "spec_draft_device"}
    if "none" in drafters:
        yield Speculation.model_fields.keys() - {"spec_type"}, "with --spec-type none"
    elif not (settings.spec_draft_model or settings.spec_draft_hf):
        yield placement, "without a draft model"
    elif drafters != {"auto"} and "draft-simple" not in drafters:
        draft_model = {"spec_draft_model", "spec_draft_hf", *placement}
        yield draft_model, "unless --spec-type is auto alone or has draft-simple"
