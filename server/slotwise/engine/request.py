"""One job as the scheduler sees it: the tokens known, the tokens computed, and its status."""

import time
import uuid
from bisect import bisect_right
from collections import Counter
from enum import Enum

from slotwise.cache.checkpoints import Checkpoints
from slotwise.cache.pool import KvSequence
from slotwise.cache.tokens import pack
from slotwise.core.adapters import mix_in
from slotwise.core.errors import ContextOverflow
from slotwise.core.image_tokens import Positions, tile_edges
from slotwise.core.images import PromptImage
from slotwise.core.stats import Tier
from slotwise.engine.messages import Job

Status = Enum("Status", "WAITING LOADING RUNNING PREEMPTED FINISHED")
_TEXT = Positions()


class Request:
    """Once it has been added to the scheduler, nothing else changes it. A lower id goes first."""

    sequence: KvSequence  # these three from its admission on
    seq_id: int
    slot: int

    def __init__(self, id: int, job: Job, n_ctx: int, is_slot_action: bool = False) -> None:
        self.id, self.job, self.status = id, job, Status.WAITING
        self.is_slot_action = is_slot_action  # it only fills a slot, for a save or a restore
        self.tokens, options = pack(job.prompt.tokens), job.options
        self.n_prompt = len(self.tokens)
        if not self.n_prompt:
            raise ValueError("a prompt has at least one token")
        if self.n_prompt >= n_ctx:  # it was checked for an earlier worker, which found more memory
            raise ContextOverflow(self.n_prompt, n_ctx)
        self.positions = Positions(self.tokens) if job.prompt.images else _TEXT
        self._tile_edges = tile_edges(self.tokens) if job.prompt.images else []
        wanted = n_ctx if options.max_tokens is None else options.max_tokens
        self.max_length = min(self.n_prompt + wanted, n_ctx)
        self.has_stopped = not wanted  # no token will be added
        # A salt of its own shares nothing, and still lets a preempted request resume.
        self.salt = options.cache_salt if options.cache_prompt else uuid.uuid4().hex
        self.adapters = mix_in(options.cache_salt)
        # Positions whose logits have been reported. Those of the others cannot come from a cache.
        self.n_scored = self.n_prompt if options.prompt_logprobs is None else 0
        self.arrived = time.monotonic()
        self.reused = Counter[Tier]()  # what the cache gave, when it was last loaded
        self.checkpoints: Checkpoints = {}  # those that are due, in order
        self.auto_checkpoints = options.cache_prompt and not is_slot_action
        self.awaited = 0  # the position that another request waits for it to reach
        self.overtaken = 0  # times, while it was too large for the pool
        self.is_expected = False  # an agent's next turn, which came soon after its tool call
        self.peak_cells = 0  # cells that must be free while it loads

    @property
    def n_generated(self) -> int:
        return len(self.tokens) - self.n_prompt

    @property
    def is_done(self) -> bool:
        """Whether nothing is left to compute. The last token of a reply never is."""
        over = self.has_stopped and self.status is Status.RUNNING
        return over and (self.n_generated > 0 or self.sequence.n_computed == self.n_prompt)

    @property
    def is_scoring(self) -> bool:
        return self.n_scored < self.n_prompt

    @property
    def reusable(self) -> int:
        """A token is computed even if it is cached, if its logits are needed."""
        if self.is_scoring:
            return self.n_scored
        return len(self.tokens) if self.has_stopped else len(self.tokens) - 1

    @property
    def n_uncomputed(self) -> int:
        """Before the next logits, checkpoint or edge of a tile."""
        end = next(iter(self.checkpoints)) if self.checkpoints else len(self.tokens)
        if self.has_tiles_left:
            end = min(
                end, self._tile_edges[bisect_right(self._tile_edges, self.sequence.n_computed)]
            )
        return end - self.sequence.n_computed

    @property
    def has_tiles_left(self) -> bool:
        return bool(self._tile_edges) and self.sequence.n_computed < self._tile_edges[-1]

    @property
    def is_at_tile(self) -> bool:
        """Whether the next token to compute is a cell of an image."""
        return self.has_tiles_left and self.tokens[self.sequence.n_computed] < 0

    def images_left(self) -> list[PromptImage]:
        return [image for image in self.job.prompt.images if image.end > self.sequence.n_computed]

    @property
    def urgency(self) -> int:
        """The tokens to compute before someone is served."""
        ahead = self.awaited - self.sequence.n_computed
        return ahead if ahead > 0 else len(self.tokens) - self.sequence.n_computed
