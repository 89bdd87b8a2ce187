"""What the engine says about itself. Plain numbers: the web side turns them into metrics."""

from collections import Counter
from itertools import zip_longest
from typing import Literal

from msgspec import Struct, structs

Tier = Literal["kv", "ram", "disk"]
MemoryKind = Literal["attention", "sliding-window", "recurrent"]


class Bounds(Struct, frozen=True):
    """What a request is checked against."""

    n_ctx: int
    slots: int
    n_embd: int
    adapters: tuple[str, ...] = ()  # their digests, by id


class AdapterFile(Struct, frozen=True):
    path: str
    digest: str
    task_name: str
    prompt_prefix: str


class Served(Struct, frozen=True):
    """What was really loaded and allocated."""

    description: str
    devices: tuple[str, ...]
    memory: MemoryKind
    n_ctx: int  # the most tokens that one request may hold
    n_ctx_train: int
    pool_tokens: int
    slots: int
    n_embd: int
    n_params: int
    size_bytes: int
    drafters: tuple[str, ...] = ()
    cache_ram_bytes: int = 0
    cache_disk_bytes: int = 0
    cache_folder: str | None = None
    projector: str = ""  # its identity, if the model sees
    mapped_bytes: int = 0  # of weights, which the system counts as free RAM
    adapters: tuple[AdapterFile, ...] = ()

    @property
    def bounds(self) -> Bounds:
        digests = tuple(file.digest for file in self.adapters)
        return Bounds(self.n_ctx, self.slots, self.n_embd, digests)


class SlotStats(Struct, frozen=True, array_like=True, gc=False):
    id: int
    job: int | None = None  # None: idle
    prompt_tokens: int = 0
    cached_tokens: int = 0
    computed_tokens: int = 0
    generated_tokens: int = 0
    max_tokens: int = 0


class Stats(Struct, array_like=True):
    """Totals count from the start of the server; the rest is the present state."""

    slots: list[SlotStats] = []
    waiting: int = 0
    pool_used_tokens: int = 0  # running requests and idle prefixes together
    pool_active_tokens: int = 0  # running requests alone
    cache_ram_bytes: int = 0
    cache_disk_bytes: int = 0
    longest_sequence: int = 0

    prompt_tokens_total: int = 0  # computed, not reused
    prompt_seconds_total: float = 0.0
    generated_tokens_total: int = 0
    generated_seconds_total: float = 0.0
    reused_tokens_total: dict[Tier, int] = {}
    decodes_total: int = 0
    busy_slots_total: int = 0  # summed over decodes
    preemptions_total: int = 0
    drafts_total: int = 0
    draft_tokens_total: int = 0
    draft_accepted_total: list[int] = []  # by position in the draft
    restarts_total: int = 0
    images_encoded_total: int = 0
    image_seconds_total: float = 0.0

    def count_reused(self, reused: Counter[Tier]) -> None:
        for tier, tokens in reused.items():
            self.reused_tokens_total[tier] = self.reused_tokens_total.get(tier, 0) + tokens

    def count_draft(self, length: int, accepted: int) -> None:
        self.drafts_total += 1
        self.draft_tokens_total += length
        self.draft_accepted_total += [0] * (accepted - len(self.draft_accepted_total))
        for index in range(accepted):
            self.draft_accepted_total[index] += 1


def carry_over(before: Stats, now: Stats) -> Stats:
    """The present state, with totals that go on from those of earlier workers."""
    longest = max(before.longest_sequence, now.longest_sequence)
    stats = structs.replace(now, longest_sequence=longest)
    for name in (name for name in Stats.__struct_fields__ if name.endswith("_total")):
        old, new = getattr(before, name), getattr(now, name)
        if isinstance(old, dict):
            setattr(stats, name, dict(Counter(old) + Counter(new)))
        elif isinstance(old, list):
            setattr(stats, name, [a + b for a, b in zip_longest(old, new, fillvalue=0)])
        else:
            setattr(stats, name, old + new)
    return stats


class SlotReport(Struct, frozen=True):
    """The outcome of saving, restoring or erasing a slot."""

    tokens: int
    bytes: int
    seconds: float
