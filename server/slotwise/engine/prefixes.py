"""The prefix cache at work: `cache` decides, and this moves the cells and states.

An idle lane is copied to RAM bit by bit, so that by the time its room is needed, clearing it
usually costs nothing.
"""

import logging
import time
from collections import Counter
from collections.abc import Iterator

from slotwise.cache import marks, match
from slotwise.cache.lanes import Lane, Lanes
from slotwise.cache.match import Match
from slotwise.cache.store import Store
from slotwise.cache.tokens import Tokens, common
from slotwise.cache.tree import Blob, Item, checkpoints
from slotwise.core.stats import Tier
from slotwise.engine.chores import Chore, result
from slotwise.engine.memories import Memories

log = logging.getLogger(__name__)

_NEARLY_FULL = 0.75


class Prefixes:
    def __init__(
        self, memories: Memories, lanes: Lanes, store: Store, crowded: bool, stride: int
    ) -> None:
        """`crowded`: attention is slowed by idle cells, so they leave when work arrives.
        `stride`: the most cells to copy at a time.
        """
        self.memories, self.lanes, self.store = memories, lanes, store
        self.stateful = memories.stateful
        self._crowded = crowded and store.ram_budget > 0
        self._stride = stride

    def match(self, tokens: Tokens, salt: str, most: int) -> Match:
        return match.find(tokens, salt, most, self.lanes, self.store.tree, self.stateful)

    def open(self, tokens: Tokens, salt: str, found: Match) -> Lane:
        """A lane with the part of the match that the pool holds. `fill` adds the rest."""
        now, source, state = time.time(), found.lane, None
        self.store.touch(found.path, now)
        if found.state:
            self.store.renew(found.state, now)
        if source and not source.busy and source.length == found.shared:
            lane = source
        else:
            lane = next(lane for lane in self.lanes.idle() if lane is not source)
            self._evict(lane)
            if source:
                self.memories.share(source.id, lane.id, found.shared)
                self.lanes.fork(source, lane, found.shared)
                if self.stateful and found.state is None:
                    state = self.memories.state(source.id)
        lane.whole = not (found.chunks or found.state)
        self.lanes.occupy(lane, tokens, salt, now)
        self.thin_out()
        self.make_room(0)  # a fork's sliding window is a copy
        if state:
            self.memories.set_state(lane.id, state)
        return lane

    def thin_out(self) -> None:
        """Call it when there is work to do, which idle cells may be slowing."""
        for lane in self.lanes.idle() if self._crowded else ():
            self._evict(lane)

    def fill(self, lane: Lane, found: Match) -> Chore[Counter[Tier]]:
        """Returns how many tokens each tier gave. What cannot be loaded is simply computed."""
        reused = Counter[Tier]({"kv": lane.length})
        try:
            for chunk, end in found.chunks:
                if not (item := chunk.cells) or item.end < end:
                    return self._give_up(lane, reused)
                tier: Tier = "disk" if item.blob is None else "ram"
                blob = yield from result(self.store.fetch(item))
                start = lane.length
                if not self.add_cells(lane, blob, item.end - chunk.start, end):
                    return self._give_up(lane, reused)
                reused[tier] += end - start
                yield True
            if found.state:
                self.memories.set_state(lane.id, (yield from result(self.store.fetch(found.state))))
        except (OSError, ValueError) as error:
            log.warning("a cached prompt cannot be used, and is computed again: %s", error)
            # All that follows is computed now, and is better stored afresh than trusted.
            unread = [chunk.cells for chunk, end in found.chunks if end > lane.length]
            for suspect in filter(None, [*unread, found.state]):
                self.store.drop(suspect)
            return self._give_up(lane, reused)
        lane.whole = True
        return reused

    def add_cells(self, lane: Lane, blob: Blob, count: int, end: int) -> bool:
        """Extend a lane up to `end` from `count` saved cells, unless the pool has no room."""
        if not self.make_room(count):
            return False
        self.memories.add_cells(lane.id, blob, lane.length, end)
        lane.length = end
        return True

    def review(self, found: Match, wanted: marks.Marks) -> None:
        """Keep the checkpoints on a prompt's path that its successors are likely to need."""
        now = time.time()
        for item in checkpoints(found.path):
            near = [lasting for at, lasting in wanted.items() if 0 <= at - item.end < marks.NEAR]
            item.lasting |= any(near)
            if near or item is found.state:
                self.store.renew(item, now)
            elif not item.lasting:
                self.store.demote(item)

    def checkpoint(self, lane: Lane, lasting: bool, used: float) -> None:
        tokens = lane.tokens[: lane.length]
        path = self.store.tree.find(tokens, lane.salt)
        self.store.touch(path, used)
        if path and path[-1][1] == lane.length and (item := path[-1][0].states.get(lane.length)):
            item.lasting |= lasting
            self.store.renew(item, max(used, item.used))
        elif self.store.make_room(self.memories.state_size(lane.id), used):
            self.keep_state(tokens, lane.salt, self.memories.state(lane.id), used).lasting = lasting

    def keep_state(self, tokens: Tokens, salt: str, blob: Blob, used: float) -> Item:
        chunk, _ = self.store.tree.insert(tokens, salt)[-1]
        return self.store.put(chunk, len(tokens), blob, used, is_state=True)

    def release(self, lane: Lane) -> None:
        if not lane.whole:
            self.empty(lane)
        opened = lane.used
        self.lanes.release(lane, time.time())
        if self.stateful:  # or the copy of its cells, being newer, would evict its checkpoints
            for item in checkpoints(self.store.tree.find(lane.tokens, lane.salt)):
                if item.used >= opened:
                    self.store.renew(item, lane.used)

    def empty(self, lane: Lane) -> None:
        self.memories.clear(lane.id)
        self.lanes.clear(lane)

    def make_room(self, cells: int) -> bool:
        """Clear idle lanes until so many cells are free."""
        lanes = self.lanes
        if lanes.used + cells <= lanes.cells:
            return True
        if lanes.active + cells > lanes.cells:
            return False
        for lane in lanes.idle():
            if lanes.used + cells > lanes.cells:
                self._evict(lane)
        return True

    def forget(self, tokens: Tokens, salt: str) -> None:
        """Drop a prompt, except for the part that it shares with others."""
        for lane in self.lanes.idle():
            if lane.salt == salt and 0 < lane.length == common(lane.tokens, tokens):
                self.empty(lane)
        for chunk, end in reversed(self.store.tree.find(tokens, salt)):
            if chunk.children or end < chunk.start + len(chunk.tokens):
                break
            for item in chunk.items:
                self.store.drop(item)

    def tend(self) -> bool:
        """Do a little of the copying that is due. Returns whether anything was done."""
        self.store.tend()
        if self.store.is_writing:  # more would evict what has yet to be written
            return False
        for lane in self.lanes:
            due = lane.length - lane.offered
            if due > 0 and (not lane.busy or (due >= self._stride and self._may_pause(lane))):
                if self._back_up(lane):
                    return True
                lane.offered = lane.length
        return False

    def save_slowly(self) -> Iterator[None]:
        """Put everything on disk, the newest first, one item at a time."""
        for lane in self.lanes.idle():
            self._checkpoint_end(lane)
            yield
        self.store.stamp()
        while self.store.write_newest():
            yield

    def save_all(self, deadline: float) -> None:
        """Put everything on disk, the newest first, until time.monotonic() reaches the deadline."""
        for lane in reversed(self.lanes.idle()):
            while self.store.wait(deadline) and self._back_up(lane):
                pass
            if self.store.wait(deadline):
                self._evict(lane)
        self.store.stamp()
        self.store.flush(deadline)

    def _may_pause(self, lane: Lane) -> bool:
        """Copying all of a paused request in one step would stall the others."""
        active = self.lanes.active
        return lane.whole and active > max(lane.length, _NEARLY_FULL * self.lanes.cells)

    def _evict(self, lane: Lane) -> None:
        if lane.length:
            while self._back_up(lane):
                pass
            self._checkpoint_end(lane)
            self.empty(lane)

    def _checkpoint_end(self, lane: Lane) -> None:
        if self.stateful and self.store.ram_budget and lane.length >= marks.NEAR:
            self.checkpoint(lane, False, lane.used)

    def _back_up(self, lane: Lane) -> bool:
        """Copy the first chunk that the store lacks. False if none is left or none fits."""
        if not (self.store.ram_budget and (gap := self._first_gap(lane))):
            return False
        start, end = gap
        if not self.store.make_room(self.memories.cells_size(lane.id, start, end), lane.used):
            return False
        if self._first_gap(lane) == gap:  # making room may have pruned the path
            chunk, _ = self.store.tree.insert(lane.tokens[:end], lane.salt)[-1]
            blob = self.memories.cells(lane.id, start, end)
            self.store.put(chunk, end, blob, lane.used, is_state=False)
        return self._first_gap(lane) != gap

    def _first_gap(self, lane: Lane) -> tuple[int, int] | None:
        path = self.store.tree.find(lane.tokens[: lane.length], lane.salt)
        self.store.touch(path, lane.used)
        for chunk, end in path:
            if chunk.cells is None or chunk.cells.end < end:
                return chunk.start, end
        start = path[-1][1] if path else 0
        end = min(start + self._stride, lane.length)
        return (start, end) if end - start >= (self._stride if lane.busy else 1) else None

    def _give_up(self, lane: Lane, reused: Counter[Tier]) -> Counter[Tier]:
        if self.stateful:  # cells are of no use without the state
            self.empty(lane)
            reused.clear()
        lane.whole = True
        return reused
