"""How the settings translate into contexts. The worker builds these, and the planner sizes them."""

from typing import Any, NamedTuple

from slotwise.backend.context import ContextShape
from slotwise.core.errors import StartupError
from slotwise.core.settings import ModelSettings
from slotwise.models.drafters import DrafterFile

DEFAULT_SLOTS = 4
DEFAULT_DRAFT = 3
LONGEST_LOOKUP = 63
DRAFT_UBATCH = 512  # a wider one would only take memory, for its mask over the whole context
LAYER_READERS_UBATCH = 256  # EAGLE3 and DFlash set logits aside for every token of theirs
LEAST_OUTPUTS = 64  # rows of logits; a prompt is scored so many tokens at a time
MOST_SEQUENCES = 256  # llama.cpp's limit


class DraftConfig(NamedTuple):
    adaptive: bool = False  # draft only while it pays
    lookup: int = 0  # the longest draft from the request's own text
    drafter: DrafterFile | None = None
    depth: int = 0  # the longest draft from that
    forced: bool = False  # feed what a grammar dictates in one pass
    snapshots: bool = False  # keep on the device the recurrent state that guards a long draft

    @property
    def builtin_head(self) -> bool:
        """Whether the drafter is the MTP head in the model's own file, and so loads with it."""
        return self.drafter is not None and self.drafter.path is None

    @property
    def reads_model(self) -> bool:
        """Whether the drafter takes rows from each of the model's batches, and so waits for it."""
        return self.drafter is not None and not self.drafter.stands_alone

    @property
    def names(self) -> tuple[str, ...]:
        kind = self.drafter.kind if self.drafter else ""
        uses = {kind: self.depth, "lookup": self.lookup, "forced": self.forced}
        return tuple(name for name, used in uses.items() if used)


class Layout(NamedTuple):
    slots: int
    main: ContextShape
    draft: ContextShape  # of the drafter's context

    def without_spares(self, depth: int) -> "Layout":
        """As llama-server has it: a sequence id for each slot, and logits for their drafts."""
        main = self.main._replace(sequences=self.slots, outputs=self.slots * (depth + 1))
        return Layout(self.slots, main, self.draft._replace(sequences=self.slots))


def speculation(settings: ModelSettings, drafter: DrafterFile | None) -> DraftConfig:
    """`auto` alone is every drafter that applies. Beside names, it is those while they pay."""
    named = set(settings.spec_type) - {"auto"}
    if "none" in named or settings.embeddings:
        return DraftConfig()
    is_unasked = not (settings.named_drafter or settings.spec_draft_model)
    if not settings.wants_drafter or (is_unasked and experts_on_cpu(settings)):
        drafter = None
    longest = settings.spec_draft_n_max
    depth = (DEFAULT_DRAFT if longest is None else longest) if drafter else 0
    if drafter and drafter.block:  # a block must fit in one pass
        depth = min(depth, drafter.block, _draft_ubatch(settings, drafter) - 1)
    lookup = LONGEST_LOOKUP if longest is None else longest
    if named and not any(name.startswith("ngram") for name in named):
        lookup = 0
    # A head's drafts are within the rollback. llama.cpp cannot copy a split state in place.
    has_long_drafts = lookup > 0 or (drafter is not None and drafter.stands_alone)
    return DraftConfig(
        adaptive="auto" in settings.spec_type,
        lookup=lookup,
        drafter=drafter if depth else None,
        depth=depth,
        forced=True,
        snapshots=has_long_drafts and settings.split_mode != "tensor",
    )


def layout(settings: ModelSettings, drafts: DraftConfig, n_ctx: int, stateful: bool) -> Layout:
    """If the model is `stateful`, each sequence id costs memory."""
    slots = settings.parallel or DEFAULT_SLOTS
    if slots > MOST_SEQUENCES - 2:
        raise StartupError(f"--parallel can be {MOST_SEQUENCES - 2} at most, got {slots}")
    # Beyond the slots' own: ids that keep idle prefixes in the pool, and one for scratch.
    sequences = min(slots + (1 if stateful else 8) + 1, MOST_SEQUENCES)
    outputs = max(slots * (drafts.depth + 1), slots + drafts.lookup, LEAST_OUTPUTS)
    drafter = drafts.drafter
    rollback = drafts.depth if drafts.reads_model else 0
    always_wide = drafts.depth >= 2 and not (drafts.adaptive or settings.spec_draft_p_min)
    main = ContextShape(n_ctx, sequences, outputs, rollback, always_wide=always_wide)
    draft = ContextShape(n_ctx, sequences, slots, ubatch=_draft_ubatch(settings, drafter))
    if drafter and drafter.layers:
        draft = draft._replace(outputs=outputs)
    if drafter and drafter.block:  # each block takes one cell more than its draft
        draft = draft._replace(n_ctx=n_ctx + MOST_SEQUENCES)
    return Layout(slots, main, draft)


def draft_settings(settings: ModelSettings, drafter: DrafterFile) -> ModelSettings:
    """The settings as a drafter sees them: its own flags, and none that names the model's parts."""
    own: dict[str, Any] = {"moe_cache_mib": 0}
    if not drafter.borrows_cells:
        own["cache_type_k"] = settings.spec_draft_type_k
        own["cache_type_v"] = settings.spec_draft_type_v
    if drafter.path:
        own |= {"n_gpu_layers": settings.spec_draft_ngl, "override_kv": (), "n_cpu_ffn": 0}
        own |= {"cpu_moe": settings.spec_draft_cpu_moe, "n_cpu_moe": settings.spec_draft_n_cpu_moe}
        own["override_tensor"] = settings.spec_draft_override_tensor
    if drafter.path and (devices := settings.spec_draft_device):
        own |= {"device": devices, "tensor_split": (), "main_gpu": 0}
        if len(devices) == 1:
            own["split_mode"] = "layer"
    return settings.model_copy(update=own)


def _draft_ubatch(settings: ModelSettings, drafter: DrafterFile | None) -> int:
    widest = LAYER_READERS_UBATCH if drafter and drafter.layers else DRAFT_UBATCH
    return min(settings.spec_draft_n_ubatch or min(settings.n_ubatch, widest), settings.n_batch)


def experts_on_cpu(settings: ModelSettings) -> bool:
    """Each drafted token then wakes more experts, which costs what the draft would gain."""
    moved = any("exps" in str(rule) and "CPU" in str(rule) for rule in settings.override_tensor)
    return settings.cpu_moe or settings.n_cpu_moe > 0 or moved
