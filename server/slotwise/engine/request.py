"""One job as the scheduler sees it: the tokens known, the tokens computed, and its status."""

import time
import uuid
from collections import Counter
from enum import Enum

from slotwise.cache.checkpoints import Checkpoints
from slotwise.cache.pool import KvSequence
from slotwise.cache.tokens import pack
from slotwise.core.errors import ContextOverflow
from slotwise.core.stats import Tier
from slotwise.engine.messages import Job

Status = Enum("Status", "WAITING LOADING RUNNING PREEMPTED FINISHED")


class Request:
    """Once it has been added to the scheduler, nothing else changes it. A lower id goes first."""

    sequence: KvSequence  # these three from its admission on
    seq_id: int
    slot: int

    def __init__(self, id: int, job: Job, n_ctx: int) -> None:
        self.id, self.job, self.status = id, job, Status.WAITING
        self.tokens, options = pack(job.prompt.tokens), job.options
        self.n_prompt = len(self.tokens)
        if not self.n_prompt:
            raise ValueError("a prompt has at least one token")
        if self.n_prompt >= n_ctx:  # it was checked for an earlier worker, which found more memory
            raise ContextOverflow(self.n_prompt, n_ctx)
        wanted = n_ctx if options.max_tokens is None else options.max_tokens
        self.max_length = min(self.n_prompt + wanted, n_ctx)
        self.is_over = not wanted  # no token will be added
        # A salt of its own shares nothing, and still lets a preempted request resume.
        self.salt = options.cache_salt if options.cache_prompt else uuid.uuid4().hex
        # Positions whose logits have been reported. Those of the others cannot come from a cache.
        self.n_scored = self.n_prompt if options.prompt_logprobs is None else 0
        self.arrived = time.monotonic()
        self.reused = Counter[Tier]()  # what the cache gave, when it was last loaded
        self.checkpoints: Checkpoints = {}  # those that are due, in order
        self.auto_checkpoints = options.cache_prompt
        self.awaited = 0  # the position that another request waits for it to reach
        self.overtaken = 0  # times, while it was too large for the pool
        self.is_back = False  # it is an agent's next turn, and came while that was expected
        self.peak = 0  # cells that must be free while it loads

    @property
    def n_generated(self) -> int:
        return len(self.tokens) - self.n_prompt

    @property
    def is_done(self) -> bool:
        """Whether nothing is left to compute. The last token of a reply never is."""
        over = self.is_over and self.status is Status.RUNNING
        return over and (self.n_generated > 0 or self.sequence.n_computed == self.n_prompt)

    @property
    def is_scoring(self) -> bool:
        return self.n_scored < self.n_prompt

    @property
    def reusable(self) -> int:
        """A token is computed even if it is cached, if its logits are needed."""
        if self.is_scoring:
            return self.n_scored
        return len(self.tokens) if self.is_over else len(self.tokens) - 1

    @property
    def n_uncomputed(self) -> int:
        """Before the next logits or checkpoint."""
        end = next(iter(self.checkpoints)) if self.checkpoints else len(self.tokens)
        return end - self.sequence.n_computed

    @property
    def urgency(self) -> int:
        """The tokens to compute before someone is served."""
        ahead = self.awaited - self.sequence.n_computed
        return ahead if ahead > 0 else len(self.tokens) - self.sequence.n_computed
