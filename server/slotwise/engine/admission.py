"""Who runs, in which slot, and who waits.

A request starts when a slot is free and its prompt fits beside those that run. It waits instead if
one of those is about to compute a prefix that both have.
"""

import logging
import time
from bisect import insort
from dataclasses import dataclass, field

from slotwise.cache import marks
from slotwise.cache.match import Match
from slotwise.cache.tokens import Tokens, common, pack
from slotwise.core.settings import Settings
from slotwise.engine.prefixes import Prefixes
from slotwise.engine.scheduler import SMALL
from slotwise.engine.sequence import Sequence

log = logging.getLogger(__name__)

_HEADROOM = 256  # tokens for each reply to grow by, so that a newcomer is not paused at once
_MOST_OVERTAKEN = 8
_LOOK_AHEAD = 64  # requests in the queue
_LONG_MISS = 1024  # tokens
_WORTH_SHARING = 256  # tokens that another request is loading


@dataclass(eq=False)
class Slot:
    id: int
    sequence: Sequence | None = None
    # What it ran last, which is what saving it saves.
    tokens: Tokens = field(default_factory=pack)
    salt: str = ""
    used: float = 0.0


class Admission:
    def __init__(self, prefixes: Prefixes, settings: Settings, slots: int) -> None:
        self._prefixes, self._settings = prefixes, settings
        self.slots = [Slot(id) for id in range(slots)]
        self.waiting: list[Sequence] = []  # both by age
        self.running: list[Sequence] = []

    def enqueue(self, sequence: Sequence) -> None:
        # Those ahead may pass the end of a shared prefix before this one gets a slot.
        ahead = [*self.running, *self.waiting[:_LOOK_AHEAD]]
        if self._prefixes.stateful and (found := self._leader(sequence, ahead, Match())):
            self._mark(*found)
        insort(self.waiting, sequence, key=_age)

    def admit(self) -> None:
        if not self._settings.cont_batching and any(each.generated for each in self.running):
            return
        too_large: list[Sequence] = []
        for sequence in self.waiting[:_LOOK_AHEAD]:
            if len(self.running) == len(self.slots):
                return
            if (slot := self._slot_for(sequence)) is None:
                continue
            found = Match()
            if not sequence.source:
                found = self._prefixes.match(sequence.tokens, sequence.salt, sequence.reusable)
                if leader := self._leader(sequence, self.running, found):
                    self._mark(*leader)
                    continue
            # One chunk that finds no room would cost a stateful model the whole prefix.
            sequence.peak = found.peak if self._prefixes.stateful else 0
            if not self._fits(sequence, found):
                if sequence.overtaken >= _MOST_OVERTAKEN:
                    return
                too_large.append(sequence)
                continue
            for overtaken in too_large:
                overtaken.overtaken += 1
            self._start(sequence, slot, found)

    def pause(self, sequence: Sequence) -> None:
        self._stop(sequence)
        insort(self.waiting, sequence, key=_age)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._stop(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        if not sequence.job.options.cache_prompt:
            self._prefixes.forget(sequence.tokens, sequence.salt)
        if any(each.urgency > SMALL for each in self.running):
            self._prefixes.thin_out()

    def _slot_for(self, sequence: Sequence) -> Slot | None:
        """The one that this conversation had before, or else the longest unused."""
        wanted, salt = sequence.job.options.id_slot, sequence.job.options.cache_salt
        free = [it for it in self.slots if it.sequence is None and wanted in (None, it.id)]

        def claim(slot: Slot) -> tuple[int, float]:
            shared = common(slot.tokens, sequence.tokens) if slot.salt == salt else 0
            return shared if 2 * shared > len(slot.tokens) else 0, -slot.used

        return max(free, key=claim, default=None)

    def _leader(
        self, sequence: Sequence, others: list[Sequence], found: Match
    ) -> tuple[Sequence, int] | None:
        """The request that has yet to compute or load most of this one's prompt, and how much."""
        leader, best = None, 0
        for other in others:
            if other.salt == sequence.salt:
                shared = min(common(other.tokens, sequence.tokens), sequence.reusable)
                running = other.slot >= 0
                computes = shared >= found.length + marks.NEAR
                if running and not other.lane.whole:
                    awaited = computes or shared >= found.shared + _WORTH_SHARING
                else:
                    awaited = computes and not (running and other.lane.length >= shared)
                if awaited and shared > best:
                    leader, best = other, shared
        return (leader, best) if leader else None

    def _mark(self, leader: Sequence, position: int) -> None:
        if leader.slot >= 0 and not leader.lane.length < leader.awaited <= position:
            leader.awaited = position
        if self._prefixes.stateful and position < len(leader.tokens) + (not leader.generated):
            near = [at for at in leader.marks if 0 <= position - at < marks.NEAR]
            leader.marks = dict(
                sorted((leader.marks | {max(near, default=position): True}).items())
            )

    def _fits(self, sequence: Sequence, found: Match) -> bool:
        lanes = self._prefixes.lanes
        shared = min(found.shared, lanes.active_share(found.lane)) if found.lane else 0
        headroom = min(_HEADROOM, lanes.cells // 32)

        def promise(each: Sequence) -> int:
            return max(min(len(each.tokens) + headroom, each.limit), each.peak)

        promised = sum(promise(each) - each.lane.length for each in self.running)
        needed = lanes.active + promised + promise(sequence) - shared
        return needed <= lanes.cells or not self.running

    def _start(self, sequence: Sequence, slot: Slot, found: Match) -> None:
        prefixes, prompt = self._prefixes, sequence.job.prompt
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_age)
        slot.sequence, sequence.slot = sequence, slot.id
        if sequence.cached is None and not sequence.held:
            sequence.admitted = time.monotonic()
            _explain_miss(sequence, found)
        sequence.lane = lane = prefixes.open(sequence.tokens, sequence.salt, found)
        most = self._settings.ctx_checkpoints
        if prefixes.stateful and sequence.job.options.cache_prompt and not sequence.held:
            wanted = marks.choose(prompt, self._settings.checkpoint_min_step, most)
            if most is None or len(wanted) < most:
                wanted |= marks.parting(prompt, found.known)
            sequence.marks = wanted | sequence.marks
            prefixes.review(found, sequence.marks)
        sequence.filling = sequence.source(lane) if sequence.source else prefixes.fill(lane, found)

    def _stop(self, sequence: Sequence) -> None:
        if sequence.filling:
            sequence.filling.close()
        self._prefixes.release(sequence.lane)
        self.running.remove(sequence)
        slot = self.slots[sequence.slot]
        slot.sequence, slot.used = None, time.monotonic()
        slot.tokens, slot.salt = sequence.lane.tokens, sequence.job.options.cache_salt
        sequence.slot, sequence.filling, sequence.draft = -1, None, []


def _age(sequence: Sequence) -> int:
    return sequence.id


def _explain_miss(sequence: Sequence, found: Match) -> None:
    prompt = sequence.job.prompt
    if found.known and sequence.n_prompt - found.length >= _LONG_MISS:
        index = marks.message_at(prompt, found.known)
        where = f", in message {index} ({prompt.messages[index][1]})" if index >= 0 else ""
        text = "%d of %d prompt tokens are cached: the prompt diverges at token %d%s"
        log.info(text, found.length, sequence.n_prompt, found.known, where)
