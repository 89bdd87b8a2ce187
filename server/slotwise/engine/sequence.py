"""One job inside the worker: the tokens known, the tokens computed, and the reply so far."""

import time
import uuid
from collections import Counter, deque
from collections.abc import Callable

from slotwise.backend.context import Rows
from slotwise.backend.vocabulary import Vocabulary
from slotwise.cache.lanes import Lane
from slotwise.cache.marks import Marks
from slotwise.cache.tokens import pack
from slotwise.core.errors import ContextOverflow
from slotwise.core.events import Event, Finished, Progress, Started, Token, Usage
from slotwise.core.stats import SlotStats, Tier
from slotwise.decoding.lookup import Lookup
from slotwise.decoding.reply import Reply
from slotwise.decoding.sampler import Sampler
from slotwise.engine.chores import Chore
from slotwise.engine.messages import Job
from slotwise.models.layout import Speculation

Filling = Chore[Counter[Tier]]


class Sequence:
    lane: Lane  # while it runs

    def __init__(
        self,
        id: int,
        job: Job,
        reply: Reply,
        vocabulary: Vocabulary,
        n_ctx: int,
        speculation: Speculation,
    ) -> None:
        options, prompt = job.options, job.prompt.tokens
        vocabulary.check(prompt)
        if not prompt:
            raise ValueError("a prompt has at least one token")
        if len(prompt) >= n_ctx:  # it was checked for an earlier worker, which found more memory
            raise ContextOverflow(len(prompt), n_ctx)
        self.id, self.job, self.reply = id, job, reply
        self.tokens = pack(prompt)
        self.n_prompt = len(prompt)
        wanted = n_ctx if options.max_tokens is None else options.max_tokens
        self.limit = min(self.n_prompt + wanted, n_ctx)
        self._cut_by_context = self.n_prompt + wanted > n_ctx
        # A salt of its own shares nothing, and still lets a paused request resume.
        self.salt = options.cache_salt if options.cache_prompt else uuid.uuid4().hex

        self._sampler = Sampler(vocabulary, job.sampling, options, prompt, n_ctx)
        self._forced: deque[int] = deque()
        self._scored = options.logprobs is not None
        self._reports = self._scored or options.return_tokens
        # A forced token's probability needs its own row of logits.
        self._eager = speculation.forced and not self._scored
        self.lookup = Lookup(self.tokens) if speculation.lookup else None
        self.draft: list[int] = []
        self.from_follower = False
        self.drafted = self.accepted = 0

        self.slot = -1
        self.marks: Marks = {}  # where checkpoints are due, in order
        self.filling: Filling | None = None
        self.peak = 0  # cells that must be free for its filling
        self.source: Callable[[Lane], Filling] | None = None  # in place of the cache
        self.held = False  # it does not end when it is computed, and reports to no client
        self.awaited = 0  # the position that another request waits for it to reach
        self.overtaken = 0
        self.cached: int | None = None  # None until it has started
        self._arrived = self.admitted = self._first_token = time.monotonic()

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.n_prompt

    @property
    def is_over(self) -> bool:
        """Whether no token will be added."""
        return self.reply.reason is not None or len(self.tokens) >= self.limit

    @property
    def reusable(self) -> int:
        """The last token is computed even if it is cached, for its logits."""
        return len(self.tokens) - (not self.is_over)

    @property
    def gap(self) -> int:
        """The tokens to compute before the next logits or checkpoint."""
        return (next(iter(self.marks)) if self.marks else len(self.tokens)) - self.lane.length

    @property
    def urgency(self) -> int:
        """The tokens to compute before someone is served."""
        ahead = self.awaited - self.lane.length
        return ahead if ahead > 0 else len(self.tokens) - self.lane.length

    def start(self, events: list[tuple[int, Event]]) -> None:
        """Its lane holds all that the cache could give."""
        self.cached, queued = self.lane.length, self.admitted - self._arrived
        events.append((self.id, Started(self.slot, self.n_prompt, self.cached, queued)))
        self.report_progress(self.cached, events)

    def report_progress(self, processed: int, events: list[tuple[int, Event]]) -> None:
        if self.job.options.return_progress:
            seconds = time.monotonic() - self.admitted
            events.append((self.id, Progress(self.n_prompt, self.cached or 0, processed, seconds)))

    def extend(self, logits: Rows, events: list[tuple[int, Event]]) -> None:
        """Add the token that these logits predict, and any that must follow it."""
        if len(self.tokens) == self.n_prompt:
            self._first_token = time.monotonic()
            self._forced += self.reply.forced()
        raw = logits.copy() if self._scored else logits
        drawn = not self._forced
        token = self._draw(logits) if drawn else self._forced.popleft()
        self._add(
            token, self._sampler.report(token, raw, drawn=drawn) if self._scored else None, events
        )
        while self._eager and self._forced and not self.is_over:
            self._add(self._forced.popleft(), None, events)

    def ending(self) -> list[Event]:
        now, reason = time.monotonic(), self.reply.reason
        held = [] if reason else self.reply.flush()
        first_token = self._first_token if self.generated else now
        usage = Usage(
            prompt_tokens=self.n_prompt,
            cached_tokens=self.cached or 0,
            completion_tokens=self.generated,
            reasoning_tokens=self.reply.reasoning_tokens,
            prompt_seconds=first_token - self.admitted,
            completion_seconds=now - first_token,
            draft_tokens=self.drafted,
            draft_accepted=self.accepted,
        )
        context_full = self._cut_by_context and not reason
        return [*held, Finished(reason or "length", usage, self.reply.stop, context_full)]

    def stats(self) -> SlotStats:
        prompt, cached = self.n_prompt, self.cached or 0
        computed = max(0, min(self.lane.length, prompt) - cached)
        most = self.limit - prompt
        return SlotStats(self.slot, self.id, prompt, cached, computed, self.generated, most)

    def _draw(self, logits: Rows) -> int:
        """Masking costs a hundred times more than asking, and most tokens are allowed."""
        self._sampler.adjust(logits)
        token = self._sampler.choose(logits)
        if not self.reply.allows(token):
            self.reply.mask(logits)
            token = self._sampler.choose(logits)
        return token

    def _add(self, token: int, report: Token | None, events: list[tuple[int, Event]]) -> None:
        self.tokens.append(token)
        self._sampler.accept(token)
        if self.lookup:
            self.lookup.follow(token)
        if self._reports:
            events.append((self.id, report or Token(token)))
        for event in self.reply.accept(token):
            events.append((self.id, event))
        if not self._forced and self.reply.reason is None:
            self._forced += self.reply.forced()
