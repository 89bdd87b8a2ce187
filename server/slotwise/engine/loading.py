"""Load the model and build all that a generating worker runs on."""

import logging
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from slotwise.backend.context import Context
from slotwise.backend.memory import Memory
from slotwise.backend.model import Model
from slotwise.cache import budgets
from slotwise.cache.disk import Disk
from slotwise.cache.lanes import Lanes
from slotwise.cache.store import Store
from slotwise.cache.tree import CHUNK, Tree
from slotwise.core.errors import StartupError
from slotwise.core.files import cache_home
from slotwise.core.settings import Settings
from slotwise.core.stats import MemoryKind, Served
from slotwise.decoding.follower import Follower
from slotwise.decoding.reply import Replies
from slotwise.engine import identity
from slotwise.engine.memories import Memories
from slotwise.engine.prefixes import Prefixes
from slotwise.models import checkup, layout, plan
from slotwise.models.header import read_header
from slotwise.models.plan.machine import system_memory

log = logging.getLogger(__name__)

_VOCABULARY_PADDING = 128  # tokens by which two models of one family may differ


@dataclass
class Parts:
    settings: Settings
    served: Served
    speculation: layout.Speculation
    context: Context
    replies: Replies
    follower: Follower | None
    prefixes: Prefixes
    identity: str


def load(settings: Settings, path: Path, stack: ExitStack) -> Parts:
    """Closing the stack frees everything."""
    settings = plan.fit(settings, path)
    metadata = read_header(path).metadata
    drafts = layout.speculation(settings, metadata)
    model = stack.enter_context(Model(path, settings, mtp=drafts.drafter == "mtp"))
    replies = stack.enter_context(closing(Replies(model.vocabulary)))
    n_ctx = settings.ctx_size or model.n_ctx_train
    shapes = layout.layout(settings, metadata, n_ctx, model.is_stateful)
    context = stack.enter_context(Context(model, settings, shapes.main))
    if settings.warmup:
        checkup.warm_up(context)
    follower = None
    if drafts.drafter:
        mtp = drafts.drafter == "mtp"
        drafter = model if mtp else stack.enter_context(_draft_model(settings, model))
        following = stack.enter_context(Context(drafter, settings, shapes.follower, mtp=mtp))
        follower = Follower(following, context, settings.spec_draft_p_min)

    name = identity.of_cells(settings, context, path, drafts.drafter)
    # The system counts mapped weights as free memory, but those that the CPU reads must stay.
    ram = budgets.ram(settings.cache_ram, system_memory()[0] - model.mapped_bytes)
    disk, disk_bytes = _disk(settings, name)
    store = Store(Tree(name), ram, disk, disk_bytes)
    stack.callback(store.close)
    memories = Memories(Memory(context), follower)
    cells = context.n_ctx - memories.windowed  # moving cells takes one for a blank window
    lanes = Lanes(shapes.main.sequences - 1, cells, sharing=not memories.cramped)
    # Without flash attention the values are transposed, and scattered ones are slow to copy.
    stride = CHUNK if context.flash_attention else CHUNK // 8
    prefixes = Prefixes(memories, lanes, store, _is_crowded(context, settings), stride)
    served = structs.replace(
        describe(model, _longest_request(settings, model, n_ctx, shapes.slots)),
        pool_tokens=context.n_ctx,
        slots=shapes.slots,
        drafters=drafts.names,
        cache_ram_bytes=-1 if settings.cache_ram == -1 else int(ram),
        cache_disk_bytes=disk_bytes,
        cache_folder=str(disk.folder) if disk else None,
    )
    replies.wait()
    return Parts(settings, served, drafts, context, replies, follower, prefixes, name)


def describe(model: Model, n_ctx: int) -> Served:
    return Served(
        description=model.description,
        devices=tuple(model.devices),
        memory=_memory(model),
        n_ctx=n_ctx,
        n_ctx_train=model.n_ctx_train,
        pool_tokens=n_ctx,
        slots=1,
        n_embd=model.n_embd,
        n_params=model.n_params,
        size_bytes=model.size_bytes,
    )


def _memory(model: Model) -> MemoryKind:
    if model.is_recurrent:
        return "recurrent"
    return "sliding-window" if model.n_swa else "attention"


def _longest_request(settings: Settings, model: Model, n_ctx: int, slots: int) -> int:
    share = n_ctx if settings.kv_unified else n_ctx // slots
    return min(share, settings.stretched(model.n_ctx_train) or share)


def _is_crowded(context: Context, settings: Settings) -> bool:
    """CUDA's row lists read f16 alone, so other types are converted up to the highest cell."""
    converted = {settings.cache_type_k, settings.cache_type_v} != {"f16"}
    on_cuda = any(device.startswith("CUDA") for device in context.model.devices)
    return not context.row_lists or (converted and on_cuda)


def _disk(settings: Settings, name: str) -> tuple[Disk | None, int]:
    if settings.cache_disk == 0:
        return None, 0
    folder = settings.cache_dir or cache_home() / "prompts"
    try:
        disk = Disk(folder, name)
        return disk, budgets.disk(settings.cache_disk, folder)
    except OSError as error:
        log.warning("no prompts are kept on disk: cannot use %s: %s", folder, error.strerror)
        return None, 0


def _draft_model(settings: Settings, main: Model) -> Model:
    assert settings.spec_draft_model is not None
    draft = Model(settings.spec_draft_model, settings, draft=True)
    ours, theirs = main.vocabulary, draft.vocabulary
    shared = range(
        max(0, min(ours.size, theirs.size) - _VOCABULARY_PADDING * (ours.size != theirs.size))
    )
    differing = next((token for token in shared if ours.piece(token) != theirs.piece(token)), None)
    if abs(ours.size - theirs.size) > _VOCABULARY_PADDING:
        cause = f"it has {theirs.size} tokens and the model has {ours.size}"
    elif differing is not None:
        cause = f"token {differing} is {theirs.piece(differing)!r}, not {ours.piece(differing)!r}"
    else:
        return draft
    draft.close()
    raise StartupError(f"the draft model's vocabulary does not match the model's: {cause}")
