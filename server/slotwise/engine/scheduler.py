"""Who runs, in which slot, on which tokens, and where checkpoints go. It never calls the model.

A request is admitted when a slot is free and its prompt fits beside those that run. It waits
instead if one of those is about to compute a prefix that both have, and for a while if it would
evict an agent that is about to return. Between steps, each running sequence holds exactly its
request's first `n_computed` tokens.
"""

import logging
import math
import time
from bisect import insort
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from slotwise.backend.context import BatchItem
from slotwise.cache import checkpoints
from slotwise.cache.conversation import Conversation
from slotwise.cache.match import Match
from slotwise.cache.prefix_cache import PrefixCache
from slotwise.cache.tasks import Task, advance
from slotwise.cache.tokens import common
from slotwise.core.events import Failed
from slotwise.core.settings import ModelSettings
from slotwise.core.stats import Tier
from slotwise.decoding.costs import CostModel
from slotwise.decoding.speculation import Draft
from slotwise.engine.batching import PACED, SMALL, Batcher, BatchLimits, Demand
from slotwise.engine.request import Request, Status
from slotwise.engine.turns import Turns

log = logging.getLogger(__name__)

_HEADROOM = 256  # tokens for each reply to grow by, so that a newcomer is not preempted at once
_MOST_OVERTAKEN = 8
_PATIENCE = 5  # seconds for which a request gives way to agents that the pool holds
_RETRY = 0.02  # seconds, after which it asks again whether they are still expected
_LOOK_AHEAD = 64  # requests in the queue
_LONG_MISS = 1024  # tokens
_WORTH_SHARING = 256  # tokens that another request is loading


class Scheduled(Struct, frozen=True):
    request: Request
    item: BatchItem  # its tokens end with the draft
    draft: Sequence[int]
    samples: bool  # whether its last rows of logits yield tokens


Batch = list[Scheduled]


class Output(Struct, frozen=True):
    """What came of one `Scheduled`."""

    n_kept: int  # of its tokens, which leaves out the rejected part of a draft
    tokens: Sequence[int] = ()  # newly generated
    has_stopped: bool = False
    failure: Failed | None = None


@dataclass(eq=False)
class Slot:
    id: int
    request: Request | None = None
    conversation: Conversation = field(default_factory=Conversation)


class Scheduler:
    def __init__(
        self,
        cache: PrefixCache,
        settings: ModelSettings,
        n_slots: int,
        limits: BatchLimits,
        costs: CostModel,
    ) -> None:
        self._cache, self._settings, self._costs = cache, settings, costs
        self._batcher = Batcher(limits, costs)
        self._turns = Turns()
        self.slots = [Slot(id) for id in range(n_slots)]
        self.waiting: list[Request] = []  # both by id
        self.running: list[Request] = []
        self.loads: dict[Request, Task[Counter[Tier]]] = {}
        self._changed = False  # anything that a waiting request cares about
        self._retry_at = math.inf
        self.n_preemptions = 0

    @property
    def may_admit(self) -> bool:
        return self._changed or time.monotonic() > self._retry_at

    def add(self, request: Request) -> None:
        if self._cache.stateful:  # those ahead may pass a shared prefix before this one has a slot
            self._follow(request, [*self.running, *self.waiting[:_LOOK_AHEAD]], Match())
        request.is_expected = self._cache.expects(request.tokens, request.salt)
        insort(self.waiting, request, key=_age)
        self._changed = True

    def admit(self) -> list[Request]:
        """Give slots to those that can have one now, and return them."""
        self._changed, self._retry_at = False, math.inf
        if len(self.running) == len(self.slots):
            return []
        if not self._settings.cont_batching and any(each.n_generated for each in self.running):
            return []
        admitted: list[Request] = []
        too_large: list[Request] = []
        queue = sorted(self.waiting, key=_gives_way)
        for request in islice(filter(self._free_slots, queue), _LOOK_AHEAD):
            found = self._cache.match(request.tokens, request.salt, request.reusable)
            if self._follow(request, self.running, found):
                continue
            # A stateful model cannot use part of a prefix, so every block must find room.
            request.peak_cells = found.peak if self._cache.stateful else 0
            cells = self._cells_to_come(request)
            if _gives_way(request) and self._cache.would_displace(found, cells):
                self._retry_at = time.monotonic() + _RETRY
            elif cells <= self._cache.available(found) or not self.running:
                for overtaken in too_large:
                    overtaken.overtaken += 1
                self._start(request, self._best_slot(request), found)
                admitted.append(request)
            elif request.overtaken >= _MOST_OVERTAKEN:
                break
            else:
                too_large.append(request)
        return admitted

    def load(self) -> list[Request]:
        """Load cached prefixes, for as long as a chunk of prompt may take. Returns who can run."""
        deadline, loaded = time.perf_counter() + PACED, []
        for request in sorted(self.loads, key=_age):
            if (reused := advance(self.loads[request], deadline)) is None:
                continue
            self._set_status(request, Status.RUNNING)
            request.peak_cells, request.reused, position = 0, reused, request.sequence.n_computed
            # Checkpoints that are due close by are replaced by one here, which needs no cut.
            if position and (near := checkpoints.covered(request.checkpoints, position)):
                self._checkpoint(request, any(near))
            request.checkpoints = checkpoints.ahead(request.checkpoints, position)
            loaded.append(request)
        return loaded

    def take_turns(self, blocked: Sequence[Request], encoding: Sequence[Request]) -> None:
        """Choose the mix of adapters for this step. Requests with another sit it out."""
        ready = (it for it in self.running if it not in self.loads and it not in encoding)
        wanted = {it.adapters for it in ready if _demand(it, Draft(), it in blocked).n_tokens}
        self._turns.advance(wanted, time.monotonic())

    def draftable(self) -> list[Request]:
        """The streams that have only a few tokens left to compute."""
        return [
            each
            for each in self.running
            if each.status is Status.RUNNING
            and each.adapters == self._turns.current
            and each.n_generated
            and each.n_uncomputed < SMALL
            and not each.checkpoints
            and not each.has_tiles_left
        ]

    def schedule(
        self,
        drafts: Mapping[Any, Draft],
        blocked: Sequence[Request] = (),
        encoding: Sequence[Request] = (),
    ) -> list[Batch]:
        """The batches of this step, with room in the pool for all. The `blocked` cannot sample,
        and those that are `encoding` wait for an image.
        """
        while True:
            batches = self._plan(drafts, blocked, encoding)
            if self._cache.make_room(sum([len(it.item.tokens) for b in batches for it in b])):
                return batches
            if drafts:
                drafts = {}
            else:
                youngest = next(each for each in reversed(self.running) if not each.is_done)
                self._set_status(youngest, Status.PREEMPTED)
                self._release(youngest)
                self.n_preemptions += 1

    def update(self, batch: Batch, outputs: Sequence[Output]) -> None:
        requests = [each.request for each in batch]
        for request, output in zip(requests, outputs, strict=True):
            request.sequence.n_computed += output.n_kept
            request.n_scored = max(request.n_scored, request.sequence.n_computed)
            request.tokens.extend(output.tokens)
            request.has_stopped |= output.has_stopped
        for request, output in zip(requests, outputs, strict=True):
            position = request.sequence.n_computed
            if position in request.checkpoints and not output.failure:
                self._checkpoint(request, request.checkpoints.pop(position))
                self._changed = True
            if request.awaited and position >= request.awaited:
                request.awaited, self._changed = 0, True

    def finish(self, request: Request, discard: bool = False, returns: bool = False) -> None:
        """End it, whatever its status. The flags are for the cache's `release`."""
        ran = request in self.running
        self._set_status(request, Status.FINISHED)
        if ran:
            self._release(request, discard, returns)
        if not request.job.options.cache_prompt:
            self._cache.forget(Conversation(request.tokens, request.salt))

    def _set_status(self, request: Request, status: Status) -> None:
        """The one place where a status changes, and with it the list that holds the request."""
        (self.running if request in self.running else self.waiting).remove(request)
        if load := self.loads.pop(request, None):
            load.close()
        if status in (Status.LOADING, Status.RUNNING):
            insort(self.running, request, key=_age)
        elif status is Status.PREEMPTED:
            insort(self.waiting, request, key=_age)
        request.status, self._changed = status, True

    def _plan(
        self, drafts: Mapping[Any, Draft], blocked: Sequence[Request], encoding: Sequence[Request]
    ) -> list[Batch]:
        ready = {
            it.id: it
            for it in self.running
            if it.adapters == self._turns.current and it not in self.loads and it not in encoding
        }
        demands = [_demand(it, drafts.get(it, Draft()), it in blocked) for it in ready.values()]
        # Whoever waits for the disk, a grammar or a turn should not wait for a long chunk as well.
        paced = bool(self.loads or blocked or self._turns.waiting)
        return [
            [_scheduled(ready[demand.id], count, drafts) for demand, count in chunks]
            for chunks in self._batcher.batches(demands, paced)
        ]

    def _free_slots(self, request: Request) -> list[Slot]:
        wanted = request.job.options.id_slot
        return [slot for slot in self.slots if slot.request is None and wanted in (None, slot.id)]

    def _best_slot(self, request: Request) -> Slot:
        """The one that this conversation had before, or else the least recently used."""
        salt = request.job.options.cache_salt

        def claim(slot: Slot) -> tuple[int, float]:
            held = slot.conversation
            shared = held.shares(request.tokens, salt)
            goes_on = 0 < held.opening <= shared or 2 * shared > len(held.tokens)
            return shared if goes_on else 0, -held.last_used

        return max(self._free_slots(request), key=claim)

    def _follow(self, request: Request, others: list[Request], found: Match) -> bool:
        """If another has yet to compute or load a prefix of this one, have it stop there."""
        leader, position = None, 0
        least = max(checkpoints.NEAR, self._checkpoint_price() if self._cache.stateful else 0)
        for other in (each for each in others if each.salt == request.salt):
            shared = min(common(other.tokens, request.tokens), request.reusable)
            shared = request.positions.edge(shared)
            worth_waiting = shared >= found.length + least
            if other in self.running and other.sequence.loading:
                worth_waiting |= shared >= found.shared + _WORTH_SHARING
            elif other in self.running:
                worth_waiting &= other.sequence.n_computed < shared
            if worth_waiting and shared > position:
                leader, position = other, shared
        if leader is None:
            return False
        if leader in self.running:
            pending = leader.awaited > leader.sequence.n_computed
            leader.awaited = min(leader.awaited, position) if pending else position
        # A stream's newest token may be followed by a draft, so its state is never seen there.
        if self._cache.stateful and (position < len(leader.tokens) or not leader.n_generated):
            near = [at for at in leader.checkpoints if 0 <= position - at < checkpoints.NEAR]
            leader.checkpoints[max(near, default=position)] = True
            leader.checkpoints = dict(sorted(leader.checkpoints.items()))
        return True

    def _cells_to_come(self, request: Request) -> int:
        """For a newcomer and for those that run."""
        headroom = min(_HEADROOM, self._cache.capacity // 32)

        def promise(each: Request) -> int:
            return max(min(len(each.tokens) + headroom, each.max_length), each.peak_cells)

        promised = sum(promise(each) - each.sequence.n_computed for each in self.running)
        return promised + promise(request)

    def _start(self, request: Request, slot: Slot, found: Match) -> None:
        cache, prompt, most = self._cache, request.job.prompt, self._settings.ctx_checkpoints
        if request.status is Status.WAITING and not request.is_scoring:
            _explain_miss(request, found)
        self._set_status(request, Status.LOADING)
        request.sequence = cache.acquire(request.tokens, request.salt, found)
        slot.request, request.slot, request.seq_id = request, slot.id, request.sequence.id
        if cache.stateful and request.auto_checkpoints:
            wanted = checkpoints.choose(prompt, self._settings.checkpoint_min_step, most)
            if most is None or len(wanted) < most:
                wanted |= checkpoints.at_divergence(prompt, found.known)
            wanted = {request.positions.edge(at): pinned for at, pinned in wanted.items()}
            last = cache.keep_checkpoints(found, wanted | request.checkpoints)
            price = self._checkpoint_price()
            wanted = checkpoints.affordable(wanted, prompt, found.length, last, price)
            request.checkpoints = wanted | request.checkpoints
        self.loads[request] = cache.load(request.sequence, found)

    def _release(self, request: Request, discard: bool = False, returns: bool = False) -> None:
        self._cache.release(request.sequence, discard, returns)
        slot, job = self.slots[request.slot], request.job
        slot.request, prompt = None, job.prompt
        if prompt.images and not self._settings.slot_save_path:  # only saving needs their files
            prompt = replace(prompt, images=())
        slot.conversation = slot.conversation.followed_by(
            prompt, request.sequence.tokens, job.options.cache_salt, time.monotonic()
        )

    def _checkpoint_price(self) -> int:
        return self._costs.checkpoint(self._cache.state_size)

    def _checkpoint(self, request: Request, pinned: bool) -> None:
        if self._settings.ctx_checkpoints != 0:
            self._cache.checkpoint(request.sequence, pinned, time.time())


def _age(request: Request) -> int:
    return request.id


def _gives_way(request: Request) -> bool:
    """Whether it waits, rather than evict an agent that is about to return from a tool."""
    if request.status is not Status.WAITING or request.is_expected or request.is_slot_action:
        return False
    return time.monotonic() - request.arrived < _PATIENCE


def _demand(request: Request, draft: Draft, blocked: bool) -> Demand:
    n_tokens, streaming = request.n_uncomputed - draft.deferred, request.n_generated > 0
    is_tile = request.is_at_tile
    if blocked and not request.has_stopped:  # only the last token needs the sampler
        last = request.positions.edge(len(request.tokens) - 1)
        n_tokens = max(0, min(n_tokens, last - request.sequence.n_computed))
    return Demand(
        request.id,
        n_tokens,
        request.urgency,
        streaming,
        len(draft.tokens),
        request.is_scoring,
        is_tile,
    )


def _scheduled(request: Request, count: int, drafts: Mapping[Any, Draft]) -> Scheduled:
    start, draft = request.sequence.n_computed, drafts.get(request, Draft()).tokens
    tokens = request.tokens[start : start + count]
    tokens.extend(draft)
    samples = start + count == len(request.tokens) and not request.has_stopped
    outputs = 1 + len(draft) if samples else 0
    item = BatchItem(request.seq_id, start, tokens, count if request.is_scoring else outputs)
    return Scheduled(request, item, draft, samples)


def _explain_miss(request: Request, found: Match) -> None:
    prompt = request.job.prompt
    if found.known and request.n_prompt - found.length >= _LONG_MISS:
        index = checkpoints.message_at(prompt, found.known)
        where = f", in message {index} ({prompt.messages[index][1]})" if index >= 0 else ""
        text = "%d of %d prompt tokens are cached: the prompt diverges at token %d%s"
        log.info(text, found.length, request.n_prompt, found.known, where)
