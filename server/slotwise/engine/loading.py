"""Load the model and build all that a generating worker runs on."""

import logging
import math
import shutil
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from slotwise.backend.adapters import Adapters
from slotwise.backend.context import Context
from slotwise.backend.memory import Memory
from slotwise.backend.model import Model
from slotwise.cache.disk import Disk
from slotwise.cache.pool import KvPool
from slotwise.cache.prefix_cache import PrefixCache
from slotwise.cache.store import OffloadStore
from slotwise.cache.tree import BLOCK_TOKENS, PrefixTree
from slotwise.core.errors import StartupError
from slotwise.core.files import cache_home
from slotwise.core.settings import ModelSettings
from slotwise.core.stats import MemoryKind, Served
from slotwise.decoding.costs import CostModel
from slotwise.decoding.draft_policy import DraftPolicy
from slotwise.decoding.ngram import Lookup
from slotwise.decoding.reply import ReplyDecoderFactory
from slotwise.decoding.speculation import DraftLimits, Speculator
from slotwise.engine.drafting import build_drafter
from slotwise.engine.identity import model_identity, projector_identity
from slotwise.engine.images import ImageEncoder
from slotwise.engine.memory import JointMemory
from slotwise.engine.warmup import warm_up
from slotwise.models import drafters, layout, plan
from slotwise.models.adapters import adapter_files
from slotwise.models.layout import DraftConfig
from slotwise.models.plan.machine import system_memory

log = logging.getLogger(__name__)

_MIB = 2**20
_LARGEST_TIER = 8192 * _MIB  # unless a flag says more


class LoadedModel(NamedTuple):
    settings: ModelSettings
    served: Served
    drafts: DraftConfig
    context: Context
    memory: JointMemory
    cache: PrefixCache
    identity: str  # of its cells: saved ones are used only if they have the same
    costs: CostModel
    speculator: Speculator
    replies: ReplyDecoderFactory
    images: ImageEncoder | None
    adapters: Adapters


def load(settings: ModelSettings, path: Path, stack: ExitStack, reserved: int = 0) -> LoadedModel:
    """Closing the stack frees everything. `reserved` is the RAM that other models have mapped."""
    settings = plan.fit(settings, path, reserved)
    found = drafters.find(settings, path)
    if found.warning:
        log.warning("%s", found.warning)
    drafts = layout.speculation(settings, found.drafter)
    model = stack.enter_context(Model(path, settings, load_mtp=drafts.builtin_head))
    adapters = Adapters(model, adapter_files(settings))
    replies = stack.enter_context(closing(ReplyDecoderFactory(model.vocabulary)))
    n_ctx = settings.ctx_size or model.n_ctx_train
    shapes = layout.layout(settings, drafts, n_ctx, model.is_stateful)
    context = stack.enter_context(Context(model, settings, shapes.main))
    if settings.moe_cache_mib and not model.can_cache_experts:
        log.warning("--moe-cache-mib has no effect without experts and a GPU, or with -sm tensor")
    images = _image_encoder(settings, context, stack)
    drafter = build_drafter(settings, drafts, context, shapes.draft, stack)
    memory, costs = JointMemory(Memory(context), drafter), CostModel(context.converts_if_wide)
    if settings.warmup:
        warm_up(context, memory, drafter, adapters, drafts.snapshots, costs)

    rollback = context.rollback if model.is_recurrent else None
    policy = DraftPolicy(costs, drafts.depth, min(context.n_ubatch, context.outputs), rollback)
    limits = DraftLimits(
        drafts.adaptive, drafts.lookup, settings.spec_draft_n_min, settings.spec_draft_p_min
    )
    speculator = Speculator(Lookup(model.vocabulary.end_tokens), drafter, policy, limits)

    identity = model_identity(settings, context, path, drafts.drafter)
    ram = _ram_budget(settings, model, reserved)
    disk, disk_bytes = _disk(settings, identity, path)
    store = stack.enter_context(closing(OffloadStore(PrefixTree(identity), ram, disk, disk_bytes)))
    # Moving cells takes one for a blank window.
    capacity = context.n_ctx - 1 if memory.windowed else context.n_ctx
    pool = KvPool(shapes.main.sequences - 1, capacity, sharing=not memory.swa_cache_too_small)
    # Without flash attention the values are transposed, and scattered ones are slow to copy.
    stride = BLOCK_TOKENS if context.flash_attention else BLOCK_TOKENS // 8
    defragments = settings.cache_idle_slots and ram > 0 and context.reads_idle_cells
    cache = PrefixCache(memory, pool, store, stride, defragments)
    served = structs.replace(
        describe(model, adapters, _longest_request(settings, model, n_ctx, shapes.slots)),
        pool_tokens=context.n_ctx,
        slots=shapes.slots,
        drafters=drafts.names,
        cache_ram_bytes=-1 if settings.cache_ram == -1 else int(ram),
        cache_disk_bytes=disk_bytes,
        cache_folder=str(disk.folder) if disk else None,
        projector=images.identity if images else "",
    )
    replies.wait()
    return LoadedModel(
        settings,
        served,
        drafts,
        context,
        memory,
        cache,
        identity,
        costs,
        speculator,
        replies,
        images,
        adapters,
    )


def describe(model: Model, adapters: Adapters, n_ctx: int) -> Served:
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
        mapped_bytes=model.mapped_bytes,
        adapters=adapters.files,
    )


def _memory(model: Model) -> MemoryKind:
    if model.is_recurrent:
        return "recurrent"
    return "sliding-window" if model.n_swa else "attention"


def _longest_request(settings: ModelSettings, model: Model, n_ctx: int, slots: int) -> int:
    share = n_ctx if settings.kv_unified else n_ctx // slots
    share = min(share, settings.kv_unified_per_slot or share)
    return min(share, settings.stretched(model.n_ctx_train) or share)


def _ram_budget(settings: ModelSettings, model: Model, reserved: int) -> float:
    if settings.cache_ram is not None:
        return math.inf if settings.cache_ram < 0 else settings.cache_ram * _MIB
    # The system counts mapped weights as free memory, but those that the CPU reads must stay.
    free = system_memory()[0] - model.mapped_bytes - reserved
    return max(0, min(_LARGEST_TIER, free // 2 // _MIB * _MIB))


def _disk(settings: ModelSettings, identity: str, model: Path) -> tuple[Disk | None, int]:
    if settings.cache_disk == 0:
        return None, 0
    folder = settings.cache_dir or cache_home() / "prompts"
    try:
        disk = Disk(folder, identity, model.name)
        if settings.cache_disk:
            return disk, settings.cache_disk * _MIB
        return disk, min(_LARGEST_TIER, shutil.disk_usage(folder).free // 10 // _MIB * _MIB)
    except OSError as error:
        log.warning("no prompts are kept on disk: cannot use %s: %s", folder, error.strerror)
        return None, 0


def _image_encoder(
    settings: ModelSettings, context: Context, stack: ExitStack
) -> ImageEncoder | None:
    if not (path := settings.projector):
        return None
    try:  # only now, since a build of the user's own may lack it
        from slotwise.backend.projector import Projector
    except (OSError, RuntimeError, AttributeError) as error:
        raise StartupError(f"libmtmd does not load ({error}); --no-mmproj needs none") from None

    identity = projector_identity(settings, path)
    projector = stack.enter_context(closing(Projector(path, context, settings, identity)))
    return stack.enter_context(closing(ImageEncoder(projector, settings.image_cache * _MIB)))
