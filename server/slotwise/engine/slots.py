"""Saving, restoring and erasing a slot, as tasks.

Both directions go through an ordinary request that generates nothing. So whatever the cache or the
file cannot supply is computed, and neither can fail for lack of it.
"""

import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from slotwise.cache import records, slot_file
from slotwise.cache.slot_file import SlotHeader, SlotPart
from slotwise.cache.tasks import Task, result
from slotwise.cache.tokens import pack
from slotwise.cache.tree import BLOCK_TOKENS, Blob
from slotwise.core.errors import RequestError
from slotwise.core.messages import Prompt
from slotwise.core.sampling import Options
from slotwise.core.stats import SlotReport
from slotwise.engine.loading import LoadedModel
from slotwise.engine.messages import Job, SlotAction
from slotwise.engine.request import Request
from slotwise.engine.scheduler import Scheduler

T = TypeVar("T")


class SlotFiles:
    def __init__(self, loaded: LoadedModel, scheduler: Scheduler) -> None:
        self._loaded, self._cache, self._scheduler = loaded, loaded.cache, scheduler
        self._vocabulary = loaded.context.model.vocabulary
        self._thread = ThreadPoolExecutor(1, "slot-files")

    def perform(self, order: SlotAction) -> Task[SlotReport]:
        started, slot = time.monotonic(), self._scheduler.slots[order.slot]
        while slot.request:
            yield False
        if order.action == "erase":
            erased, slot.tokens = slot.tokens, pack()
            self._cache.forget(erased, slot.salt)
            return SlotReport(len(erased), 0, time.monotonic() - started)
        path, saves = Path(os.fsdecode(order.path)), order.action == "save"
        try:
            with ExitStack() as stack:
                tokens = yield from (self._save if saves else self._restore)(order, path, stack)
            return SlotReport(tokens, path.stat().st_size, time.monotonic() - started)
        except (OSError, records.Damaged) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            message = f"filename: cannot {order.action} {path.name}: {cause}"
            raise RequestError(message, status=507 if saves else 400) from None

    def _save(self, order: SlotAction, path: Path, stack: ExitStack) -> Task[int]:
        slot, loaded = self._scheduler.slots[order.slot], self._loaded
        tokens, salt, end = slot.tokens, slot.salt, len(slot.tokens)
        fingerprint = slot_file.fingerprint(self._vocabulary)
        header = SlotHeader(slot_file.VERSION, fingerprint, loaded.identity, salt, tokens.tolist())
        seq_id = (yield from self._prefill(order, header, stack)) if tokens else 0
        checkpoints = yield from self._cache.export_checkpoints(tokens, salt)
        states = {at: state for at, (state, _) in checkpoints.items()}
        header.checkpoints.update({at: pinned for at, (_, pinned) in checkpoints.items()})
        if tokens and self._cache.stateful:
            states[end] = loaded.memory.state(seq_id)
        for start in range(0, end, BLOCK_TOKENS):
            header.parts.append(SlotPart("cells", start, min(start + BLOCK_TOKENS, end)))
        header.parts.extend(SlotPart("state", at, at) for at in states)
        path.parent.mkdir(parents=True, exist_ok=True)
        file = stack.enter_context(records.replacing(path))
        yield from self._in_thread(slot_file.write_header, file, header)
        for part in header.parts:
            if part.kind == "state":
                blob = states[part.end]
            else:
                blob = loaded.memory.cells(seq_id, part.start, part.end)
            yield from self._in_thread(records.write, file, b"{}", blob)
        yield from self._in_thread(_make_durable, file)
        return end

    def _restore(self, order: SlotAction, path: Path, stack: ExitStack) -> Task[int]:
        file = stack.enter_context(path.open("rb"))
        header = yield from self._in_thread(slot_file.read_header, file)
        self._check(header)
        if not (tokens := pack(header.tokens)):
            self._scheduler.slots[order.slot].tokens = tokens
            return 0
        offsets = {}
        if header.identity == self._loaded.identity:
            offsets = yield from self._in_thread(slot_file.locate_parts, file, header)

        def read(offset: int) -> Future[Blob]:
            return self._thread.submit(slot_file.read_part, file, offset)

        parts = {part: partial(read, offset) for part, offset in offsets.items()}
        stack.enter_context(self._cache.mount(tokens, header.salt, parts))
        yield from self._prefill(order, header, stack)
        for at, pinned in header.checkpoints.items():
            if read_state := parts.get(SlotPart("state", at, at)):
                with suppress(OSError, ValueError):  # a checkpoint only ever saves work
                    state = yield from result(read_state())
                    self._cache.import_checkpoint(tokens[:at], header.salt, state, pinned)
        return len(tokens)

    def _check(self, header: SlotHeader) -> None:
        n_ctx = self._loaded.served.n_ctx
        if header.vocabulary != slot_file.fingerprint(self._vocabulary):
            raise records.Damaged("it was saved with a model that has another vocabulary")
        if len(header.tokens) >= n_ctx:
            raise records.Damaged(f"it has {len(header.tokens)} tokens, and the context {n_ctx}")
        if not all(0 <= token < self._vocabulary.size for token in header.tokens):
            raise records.Damaged("it has a token that the model does not")

    def _prefill(self, order: SlotAction, header: SlotHeader, stack: ExitStack) -> Task[int]:
        """Returns the id of a sequence that holds the tokens, until the stack closes."""
        options = Options(max_tokens=0, cache_salt=header.salt, id_slot=order.slot)
        job = Job(Prompt(header.tokens), options=options)
        request = Request(-order.id, job, self._loaded.served.n_ctx)  # ahead of every client's
        request.auto_checkpoints = False
        if self._cache.stateful:
            due = sorted(header.checkpoints.items())
            request.checkpoints = {at: pinned for at, pinned in due if at < request.n_prompt}
        self._scheduler.add(request)
        stack.callback(self._scheduler.finish, request)
        while not request.is_done:
            yield False
        return request.seq_id

    def _in_thread(self, function: Callable[..., T], *arguments: Any) -> Task[T]:
        yield True
        return (yield from result(self._thread.submit(function, *arguments)))


def _make_durable(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
