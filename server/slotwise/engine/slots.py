"""Saving, restoring and erasing a slot, as tasks.

Saving and restoring go through an ordinary request that generates nothing. So whatever the cache
or the file cannot supply is computed, and neither can fail for lack of it.
"""

import math
import os
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from msgspec import structs

from slotwise.cache import records, slot_file
from slotwise.cache.conversation import Conversation
from slotwise.cache.pool import KvSequence
from slotwise.cache.slot_file import SlotHeader, SlotImage, SlotPart
from slotwise.cache.tasks import Task, result
from slotwise.cache.tokens import pack
from slotwise.cache.tree import BLOCK_TOKENS, Blob
from slotwise.core.adapters import mix_in
from slotwise.core.errors import RequestError
from slotwise.core.files import remove_leftovers, replacing
from slotwise.core.images import PromptImage
from slotwise.core.messages import Prompt
from slotwise.core.sampling import Options
from slotwise.core.stats import SlotReport
from slotwise.engine import slot_images
from slotwise.engine.loading import LoadedModel
from slotwise.engine.messages import Job, SlotAction
from slotwise.engine.request import Request, Status
from slotwise.engine.scheduler import Scheduler, Slot

T = TypeVar("T")


class SlotActions:
    def __init__(
        self, loaded: LoadedModel, scheduler: Scheduler, inherited: Mapping[int, Conversation]
    ) -> None:
        self._loaded, self._cache, self._scheduler = loaded, loaded.cache, scheduler
        self._vocabulary = loaded.context.model.vocabulary
        self._thread = ThreadPoolExecutor(1, "slot-files")
        self._acting: set[Slot] = set()
        for slot in scheduler.slots:
            slot.conversation = inherited.get(slot.id, slot.conversation)
        self._reported = {slot: slot.conversation for slot in scheduler.slots}
        if folder := loaded.settings.slot_save_path:
            remove_leftovers(folder)

    def changes(self) -> dict[int, Conversation]:
        """Since the last call. An action shows only at its end, so a crash lets it start again."""
        changed = {}
        for slot, reported in self._reported.items():
            if slot.conversation is not reported and slot not in self._acting:
                changed[slot.id] = self._reported[slot] = slot.conversation
        return changed

    def perform(self, order: SlotAction) -> Task[SlotReport]:
        started, slot = time.monotonic(), self._scheduler.slots[order.slot]
        while slot.request or slot in self._acting:
            yield False
        self._acting.add(slot)
        try:
            if order.action == "erase":
                tokens, size = (yield from self._erase(slot)), 0
            else:
                tokens, size = yield from self._transfer(order)
        finally:
            self._acting.remove(slot)
        return SlotReport(tokens, size, time.monotonic() - started)

    def _erase(self, slot: Slot) -> Task[int]:
        erased, slot.conversation = slot.conversation, Conversation()
        others = [each.conversation for each in self._scheduler.slots]
        kept = [other.tokens for other in others if other.salt == erased.salt]
        if self._loaded.images:
            self._loaded.images.forget(erased.salt)
        yield from self._cache.erase(erased, kept)
        return len(erased.tokens)

    def _transfer(self, order: SlotAction) -> Task[tuple[int, int]]:
        """Returns the tokens and the bytes in the file."""
        path, saves = Path(os.fsdecode(order.path)), order.action == "save"
        try:
            with ExitStack() as stack:
                tokens = yield from (self._save if saves else self._restore)(order, path, stack)
            return tokens, path.stat().st_size
        except (OSError, records.Damaged) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            message = f"filename: cannot {order.action} {path.name}: {cause}"
            raise RequestError(message, status=507 if saves else 400) from None

    def _save(self, order: SlotAction, path: Path, stack: ExitStack) -> Task[int]:
        held = slot_images.whole(self._scheduler.slots[order.slot].conversation)
        end = len(held.tokens)
        if not end and not (yield from self._in_thread(slot_file.is_empty, path)):
            raise RequestError(f"slot {order.slot} is empty, and would overwrite {path.name}")
        model = slot_file.fingerprint(self._vocabulary), self._loaded.identity
        version = slot_file.VERSION if held.images else slot_file.TEXT_VERSION
        header = SlotHeader(version, *model, held.salt, held.tokens.tolist(), opening=held.opening)
        header.images.extend(SlotImage(it.start, it.end, it.data) for it in held.images)
        seq = (yield from self._prefill(order, header, held.images, stack)) if end else None
        header.checkpoints.update(self._cache.checkpoints_of(held.tokens, held.salt))
        for start in range(0, end, BLOCK_TOKENS):
            header.parts.append(SlotPart("cells", start, min(start + BLOCK_TOKENS, end)))
        if end and self._cache.stateful:
            header.parts.extend(SlotPart("state", at, at) for at in [*header.checkpoints, end])
        path.parent.mkdir(parents=True, exist_ok=True)
        file = stack.enter_context(replacing(path))
        size = yield from self._in_thread(slot_file.write_header, file, header)
        for part in list(header.parts):
            assert seq
            if blob := (yield from self._cache.export(seq, part)):
                yield from self._in_thread(records.write, file, b"{}", blob)
            else:
                header.parts.remove(part)
            del blob  # one part is in memory at a time
        yield from self._in_thread(slot_file.write_header, file, header, size)
        yield from self._in_thread(_make_durable, file)
        return end

    def _restore(self, order: SlotAction, path: Path, stack: ExitStack) -> Task[int]:
        file = stack.enter_context(path.open("rb"))
        header = yield from self._in_thread(slot_file.read_header, file)
        images: tuple[PromptImage, ...] = ()
        if header.images:
            header, images = yield from self._in_thread(
                slot_images.fit, header, self._loaded.images
            )
        self._check(header)
        if not (tokens := pack(header.tokens)):
            self._scheduler.slots[order.slot].conversation = Conversation()
            return 0
        offsets = {}
        if header.identity == self._loaded.identity:
            offsets = yield from self._in_thread(slot_file.locate_parts, file, header)

        def read(offset: int) -> Future[Blob]:
            return self._thread.submit(slot_file.read_part, file, offset)

        parts = {part: partial(read, offset) for part, offset in offsets.items()}
        stack.enter_context(self._cache.mount(tokens, header.salt, parts))
        seq = yield from self._prefill(order, header, images, stack)
        for at, pinned in header.checkpoints.items():
            if read_state := parts.get(SlotPart("state", at, at)):
                yield from self._cache.import_checkpoint(seq, at, pinned, read_state)
        return len(tokens)

    def _check(self, header: SlotHeader) -> None:
        n_ctx = self._loaded.served.n_ctx
        if header.vocabulary != slot_file.fingerprint(self._vocabulary):
            raise records.Damaged("it was saved with a model that has another vocabulary")
        if len(header.tokens) >= n_ctx:
            raise records.Damaged(f"it has {len(header.tokens)} tokens, and the context {n_ctx}")
        lowest = -math.inf if header.images else 0
        if not all(lowest <= token < self._vocabulary.size for token in header.tokens):
            raise records.Damaged("it has a token that the model does not")

    def _prefill(
        self,
        order: SlotAction,
        header: SlotHeader,
        images: tuple[PromptImage, ...],
        stack: ExitStack,
    ) -> Task[KvSequence]:
        """Returns a sequence that holds the tokens, until the stack closes."""
        if not self._loaded.adapters.has(mix_in(header.salt)):
            raise RequestError("the slot's prompt was read with a LoRA adapter that is not loaded")
        options = Options(max_tokens=0, cache_salt=header.salt, id_slot=order.slot)
        job = Job(Prompt(header.tokens, images=images), options=options)
        # The negative id puts it ahead of every client's.
        request = Request(-order.id, job, self._loaded.served.n_ctx, is_slot_action=True)
        if self._cache.stateful:
            after_image = {image.end: False for image in images[-1:]}
            due = sorted((after_image | header.checkpoints).items())
            request.checkpoints = {at: pinned for at, pinned in due if at < request.n_prompt}
        self._scheduler.add(request)
        stack.callback(self._release, request, header.opening)
        while not request.is_done:
            if request.status is Status.FINISHED:
                raise RequestError("an image could not be encoded; the log says why", status=500)
            yield False
        return request.sequence

    def _release(self, request: Request, opening: int) -> None:
        is_done = request.is_done
        if request.status is not Status.FINISHED:
            self._scheduler.finish(request)
        if is_done:  # its prompt was bare tokens, which show no turns
            slot = self._scheduler.slots[request.slot]
            slot.conversation = structs.replace(slot.conversation, opening=opening)

    def _in_thread(self, function: Callable[..., T], *arguments: Any) -> Task[T]:
        yield True
        return (yield from result(self._thread.submit(function, *arguments)))


def _make_durable(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
