"""How the settings translate into contexts. The worker builds these, and the planner sizes them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from slotwise.backend.context import ContextShape
from slotwise.core.errors import StartupError
from slotwise.core.settings import ModelSettings

DEFAULT_SLOTS = 4
DEFAULT_DRAFT = 3
LONGEST_LOOKUP = 63
DRAFT_UBATCH = 512  # a wider one would only take memory, for its mask over the whole context
LEAST_OUTPUTS = 64  # rows of logits; a prompt is scored so many tokens at a time
MOST_SEQUENCES = 256  # llama.cpp's limit
# Where the head is known to work as `decoding.draft_model` drives it. Others need to be asked for.
MTP_ARCHITECTURES = ("qwen35", "qwen35moe")


class DraftConfig(NamedTuple):
    adaptive: bool = False  # draft only while it pays
    lookup: int = 0  # the longest draft from the request's own text
    drafter: str | None = None  # "mtp" or "model"
    depth: int = 0  # the longest draft from that
    forced: bool = False  # feed what a grammar dictates in one pass
    snapshots: bool = False  # keep on the device the recurrent state that guards a long draft

    @property
    def mtp(self) -> bool:
        """Whether the model's MTP head must be loaded, and so be planned for."""
        return self.drafter == "mtp"

    @property
    def names(self) -> tuple[str, ...]:
        uses = {self.drafter or "": self.depth, "lookup": self.lookup, "forced": self.forced}
        return tuple(name for name, used in uses.items() if used)


class Layout(NamedTuple):
    slots: int
    main: ContextShape
    draft: ContextShape  # of the MTP head's or the draft model's context


def speculation(settings: ModelSettings, metadata: Mapping[str, Any]) -> DraftConfig:
    """`auto` alone is every drafter that applies. Beside names, it is those while they pay."""
    named = set(settings.spec_type) - {"auto"}
    if "none" in named or settings.embeddings:
        return DraftConfig()
    architecture = metadata.get("general.architecture")
    heads = int(metadata.get(f"{architecture}.nextn_predict_layers", 0))
    if "draft-mtp" in named and heads != 1:
        raise StartupError(f"--spec-type draft-mtp needs one MTP head; this model has {heads}")
    if {"draft-mtp", "draft-simple"} <= named:
        raise StartupError("--spec-type takes draft-mtp or draft-simple, not both")
    if not named:
        named = {"ngram-simple"}
        if settings.spec_draft_model or settings.spec_draft_hf:
            named.add("draft-simple")
        elif heads == 1 and architecture in MTP_ARCHITECTURES and not experts_on_cpu(settings):
            named.add("draft-mtp")
    longest = settings.spec_draft_n_max
    drafter = "mtp" if "draft-mtp" in named else "model" if "draft-simple" in named else None
    depth = (DEFAULT_DRAFT if longest is None else longest) if drafter else 0
    lookup = LONGEST_LOOKUP if longest is None else longest
    return DraftConfig(
        adaptive="auto" in settings.spec_type,
        lookup=lookup if any(name.startswith("ngram") for name in named) else 0,
        drafter=drafter if depth else None,
        depth=depth,
        forced=True,
        snapshots=settings.split_mode != "tensor",  # llama.cpp cannot copy a split state in place
    )


def layout(
    settings: ModelSettings, metadata: Mapping[str, Any], n_ctx: int, stateful: bool
) -> Layout:
    """If the model is `stateful`, each sequence id costs memory."""
    slots = settings.parallel or DEFAULT_SLOTS
    if slots > MOST_SEQUENCES - 2:
        raise StartupError(f"--parallel can be {MOST_SEQUENCES - 2} at most, got {slots}")
    # Beyond the slots' own: ids that keep idle prefixes in the pool, and one for scratch.
    sequences = min(slots + (1 if stateful else 8) + 1, MOST_SEQUENCES)
    drafts = speculation(settings, metadata)
    outputs = max(slots * (drafts.depth + 1), slots + drafts.lookup, LEAST_OUTPUTS)
    rollback = drafts.depth if drafts.mtp else 0
    main = ContextShape(n_ctx, sequences, outputs, rollback)
    draft = ContextShape(n_ctx, sequences, slots, ubatch=min(settings.n_ubatch, DRAFT_UBATCH))
    return Layout(slots, main, draft)


def experts_on_cpu(settings: ModelSettings) -> bool:
    """Each drafted token then wakes more experts, which costs what the draft would gain."""
    moved = any("exps" in str(rule) and "CPU" in str(rule) for rule in settings.override_tensor)
    return settings.cpu_moe or settings.n_cpu_moe > 0 or moved
