"""What overrules what.

Flags beat variables, which beat config files; a later file beats an earlier one. A setting that
another leaves without effect gets a note, so none is ignored in silence.
"""

from collections.abc import Iterable, Iterator

from slotwise.cli.options import long_flag
from slotwise.cli.sources import FlagUse
from slotwise.core.settings import Settings
from slotwise.core.settings.engine import CacheSettings, SpeculationSettings
from slotwise.core.settings.images import Images
from slotwise.core.settings.replies import Samplers

Layer = dict[str, list[FlagUse]]  # what one source gives for each field

# Two ways to say one thing. Within a layer the first wins; between layers, the upper layer's does.
OVERRULES = (
    ("hf_repo", "model"),
    ("spec_draft_hf", "spec_draft_model"),
    ("cpu_moe", "n_cpu_moe"),
    ("spec_draft_cpu_moe", "spec_draft_n_cpu_moe"),
    ("load_mode", "mmap"),
    ("load_mode", "mlock"),
    ("chat_template_file", "chat_template"),
    ("rope_scale", "rope_freq_scale"),
    ("reranking", "pooling"),
)
# Likewise between layers, but two of these within a layer are an error.
EXCLUSIVE = ("grammar", "grammar_file", "json_schema", "json_schema_file")

# What a command that computes one sequence of its own has no use for.
SERVING = {"ctx_size", "parallel", "cont_batching", "kv_unified", "embeddings", "pooling"}
SERVING |= {"sleep_idle_seconds", "hang_seconds", "alias", "tags", "reranking"}
SERVING |= {"kv_unified_per_slot", "cpu_mask", "cpu_range", "prio", "poll"}
# What a server of embeddings has no use for.
GENERATING = {
    *Samplers.model_fields,
    *SpeculationSettings.model_fields,
    *CacheSettings.model_fields,
    *Images.model_fields,
}
GENERATING |= {"parallel", "cont_batching", "kv_unified", "batch_size", "warmup"}
GENERATING |= {"fit", "fit_target", "fit_ctx", "kv_unified_per_slot", "moe_cache_mib"}


def overlay(lower: Layer, upper: Layer) -> Layer:
    replaced = {field for ways in (*OVERRULES, EXCLUSIVE) if upper.keys() & ways for field in ways}
    if "hf_repo" in replaced:
        replaced.add("hf_file")  # it names a file of the replaced repository
    return {field: uses for field, uses in lower.items() if field not in replaced} | upper


def no_effect(fields: Iterable[str], circumstance: str) -> str:
    names = sorted(map(long_flag, fields))
    return f"{', '.join(names)} {'have' if len(names) > 1 else 'has'} no effect {circumstance}"


def notes_on_overruled(settings: Settings) -> Iterator[str]:
    """At most one note for each field that the user has set."""
    unnoted = set(settings.model_fields_set)
    for fields, circumstance in _overruled(settings):
        if given := unnoted & fields:
            unnoted -= given
            yield no_effect(given, circumstance)
    if "none" in settings.spec_type and len(set(settings.spec_type)) > 1:
        yield f"--spec-type {','.join(settings.spec_type)} drafts nothing: none wins over the rest"


def _overruled(settings: Settings) -> Iterator[tuple[set[str], str]]:
    if settings.embeddings or settings.reranking:
        yield GENERATING, "on a model that embeds or reranks"
    if not settings.is_router:
        yield {"models_max", "models_autoload"}, "without --models-dir or --models-preset"
    working_together = {"spec_draft_model"} if settings.draft_in_repo else set()
    for winner, _ in OVERRULES:
        if getattr(settings, winner):
            losers = {second for first, second in OVERRULES if first == winner}
            yield losers - working_together, f"beside {long_flag(winner)}"
    if not settings.mmproj_auto:
        yield Images.model_fields.keys() - {"mmproj_auto"}, "with --no-mmproj"
    elif settings.model and not (settings.mmproj or settings.hf_repo or settings.is_router):
        yield Images.model_fields.keys() - {"mmproj_auto"}, "without --mmproj"
    if not settings.mmproj_offload:
        yield {"mmproj_device"}, "with --no-mmproj-offload"
    if not settings.lora:
        yield {"lora_init_without_apply"}, "without --lora"
    if settings.fit == "off":
        yield {"fit_target", "fit_ctx"}, "with --fit off"
    if not settings.moe_cache_mib:
        yield {"moe_cache_cpu_share"}, "without --moe-cache-mib"
    if settings.cache_disk == 0:
        yield {"cache_dir"}, "with --cache-disk 0"
    placement = {"spec_draft_ngl", "spec_draft_device", "spec_draft_override_tensor"}
    placement |= {"spec_draft_cpu_moe", "spec_draft_n_cpu_moe"}
    has_file = settings.spec_draft_model or settings.spec_draft_hf
    if "none" in settings.spec_type:
        yield SpeculationSettings.model_fields.keys() - {"spec_type"}, "with --spec-type none"
    if not has_file and not (settings.hf_repo and settings.named_drafter):
        yield placement, "without a draft model"
    if not settings.wants_drafter:
        drafter = {"spec_draft_model", "spec_draft_hf", "spec_draft_n_ubatch", *placement}
        drafter |= {"spec_draft_type_k", "spec_draft_type_v"}
        yield drafter, "unless --spec-type is auto alone or has a draft-* name"
