"""Saving, restoring and erasing a slot, as chores.

Both directions go through an ordinary request that generates nothing and is held in its slot. So
whatever the cache or the file cannot supply is computed, and neither can fail for lack of it.
"""

import os
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from slotwise.cache import records, slot_file
from slotwise.cache.lanes import Lane
from slotwise.cache.slot_file import Header, Part
from slotwise.cache.tokens import pack
from slotwise.cache.tree import CHUNK, Blob, checkpoints
from slotwise.core.errors import RequestError
from slotwise.core.messages import Prompt
from slotwise.core.sampling import Options
from slotwise.core.stats import SlotReport
from slotwise.engine import identity
from slotwise.engine.admission import Slot
from slotwise.engine.chores import Chore, result
from slotwise.engine.loop import Loop
from slotwise.engine.messages import Job, SlotAction
from slotwise.engine.sequence import Filling, Sequence

T = TypeVar("T")


class Slots:
    def __init__(self, loop: Loop) -> None:
        self._loop, self._prefixes = loop, loop.prefixes
        self._vocabulary = loop.parts.context.model.vocabulary
        self._thread = ThreadPoolExecutor(1, "slot-files")

    def perform(self, order: SlotAction) -> Chore[SlotReport]:
        started, slot = time.monotonic(), self._loop.admission.slots[order.slot]
        while slot.sequence:
            yield False
        path = Path(os.fsdecode(order.path))
        try:
            if order.action == "erase":
                tokens, size = self._erase(slot), 0
            else:
                act = self._save if order.action == "save" else self._restore
                tokens = yield from act(order.id, slot, path)
                size = path.stat().st_size
        except (OSError, records.Damaged) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            status = 507 if order.action == "save" else 400
            message = f"filename: cannot {order.action} {path.name}: {cause}"
            raise RequestError(message, status=status) from None
        finally:
            self._loop.cancel(-order.id)
        return SlotReport(tokens, size, time.monotonic() - started)

    def _erase(self, slot: Slot) -> int:
        tokens, slot.tokens = slot.tokens, pack()
        self._prefixes.forget(tokens, slot.salt)
        return len(tokens)

    def _save(self, id: int, slot: Slot, path: Path) -> Chore[int]:
        tokens, salt, memories = slot.tokens, slot.salt, self._prefixes.memories
        held = self._hold(id, slot, tokens.tolist(), salt) if tokens else None
        yield from _computed(held)
        end, states = len(tokens), dict[int, Blob]()
        found = checkpoints(self._prefixes.store.tree.find(tokens, salt))
        kept = sorted((it for it in found if it.used and it.end < end), key=lambda it: it.end)
        for item in kept:
            try:
                states[item.end] = yield from result(self._prefixes.store.fetch(item))
            except (OSError, ValueError):
                self._prefixes.store.drop(item)
        if held and memories.stateful:
            states[end] = memories.state(held.lane.id)
        cells = [Part("cells", start, min(start + CHUNK, end)) for start in range(0, end, CHUNK)]
        header = Header(
            version=slot_file.VERSION,
            vocabulary=identity.of_vocabulary(self._vocabulary),
            identity=self._loop.parts.identity,
            salt=salt,
            tokens=tokens.tolist(),
            marks={item.end: item.lasting for item in kept},
            parts=[*cells, *(Part("state", at, at) for at in states)],
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        with records.replacing(path) as file:
            yield from self._in_thread(slot_file.write_header, file, header)
            for kind, start, stop in ((part.kind, part.start, part.end) for part in header.parts):
                assert held is not None
                blob = (
                    states[stop] if kind == "state" else memories.cells(held.lane.id, start, stop)
                )
                yield from self._in_thread(records.write, file, b"{}", blob)
            yield from self._in_thread(_make_durable, file)
        return end

    def _restore(self, id: int, slot: Slot, path: Path) -> Chore[int]:
        with path.open("rb") as file:
            header = yield from self._in_thread(slot_file.read_header, file)
            self._check(header)
            if not header.tokens:
                slot.tokens = pack()
                return 0
            same = header.identity == self._loop.parts.identity

            def source(lane: Lane) -> Filling:
                held.source = None  # if it is paused, the cache has what was read
                return self._read(file, header, lane)

            held = self._hold(id, slot, header.tokens, header.salt, source if same else None)
            if self._prefixes.stateful:
                held.marks |= {at: it for at, it in header.marks.items() if at < len(header.tokens)}
            yield from _computed(held)
        return len(header.tokens)

    def _check(self, header: Header) -> None:
        n_ctx = self._loop.parts.served.n_ctx
        if header.vocabulary != identity.of_vocabulary(self._vocabulary):
            raise records.Damaged("it was saved with a model that has another vocabulary")
        if len(header.tokens) >= n_ctx:
            raise records.Damaged(f"it has {len(header.tokens)} tokens, and the context {n_ctx}")
        if not all(0 <= token < self._vocabulary.size for token in header.tokens):
            raise records.Damaged("it has a token that the model does not")

    def _read(self, file: BinaryIO, header: Header, lane: Lane) -> Filling:
        prefixes, lane.whole = self._prefixes, False
        try:
            for part in header.parts:
                _, blob = yield from self._in_thread(records.read, file)
                if part.kind == "cells":
                    if not prefixes.add_cells(lane, blob, part.end - part.start, part.end):
                        raise ValueError("the pool is full")
                elif part.end == len(header.tokens):
                    prefixes.memories.set_state(lane.id, blob)
                elif prefixes.store.make_room(sum(map(len, blob)), now := time.time()):
                    kept = prefixes.keep_state(lane.tokens[: part.end], lane.salt, blob, now)
                    kept.lasting = header.marks.get(part.end, False)
        except (OSError, ValueError):
            prefixes.empty(lane)  # the tokens are intact, and are computed instead
        lane.whole = True
        return Counter()

    def _hold(
        self,
        id: int,
        slot: Slot,
        tokens: list[int],
        salt: str,
        source: Callable[[Lane], Filling] | None = None,
    ) -> Sequence:
        job = Job(Prompt(tokens), options=Options(max_tokens=0, cache_salt=salt, id_slot=slot.id))
        held = self._loop.sequence(-id, job)  # so it counts as the oldest
        held.held, held.source = True, source
        self._loop.enqueue(held)
        return held

    def _in_thread(self, function: Callable[..., T], *arguments: Any) -> Chore[T]:
        yield True
        return (yield from result(self._thread.submit(function, *arguments)))


def _computed(held: Sequence | None) -> Chore[None]:
    while held and (held.slot < 0 or held.filling or held.lane.length < held.n_prompt):
        yield False


def _make_durable(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
