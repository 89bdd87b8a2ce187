"""Choosing what the user left unset, so that the model fits."""

import bisect
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from slotwise.backend.model import load_mode
from slotwise.core.settings import ModelSettings
from slotwise.models.layout import DEFAULT_SLOTS, experts_on_cpu
from slotwise.models.plan.estimate import Estimator
from slotwise.models.plan.layers import balance
from slotwise.models.plan.usage import MemoryUsage

Change = dict[str, Any]

STEP = 1024  # between the contexts that are tried
LONGEST = 2**20
FOR_AGENTS = 131072  # the context to keep before slots and a head that nobody asked for
BEFORE_EXPERTS = 32768  # and before experts move to the CPU, which costs little
BEFORE_LAYERS = 8192  # and before whole layers do, which costs much
BEFORE_MARGIN = 4096  # and before a GPU's margin is eaten into, when nothing else may move
LARGE_UBATCH = 2048  # tokens; the engine measures whether that is faster
PASSES_A_GPU = 8  # in a batch, for each GPU after the first: they then idle a ninth of the time
LONG = 16384  # tokens; the prompts of a shorter context gain little from it
PROMPT_CACHE = 8 * 2**30
BESIDE_PINNED = 4 * 2**30  # bytes of RAM that must stay free, since pinned pages never yield
FEWER_SLOTS = (2, 1)
WITHOUT_MTP = ("auto", "ngram-simple")
PLACEMENT: Change = {
    "n_gpu_layers": None,
    "cpu_moe": False,
    "n_cpu_moe": 0,
    "override_tensor": (),
    "tensor_split": (),
}


def fitted(settings: ModelSettings, estimator: Estimator) -> MemoryUsage:
    """The best way to run within what is set. If none fits, the least that would be needed."""
    usage = _placed(settings, estimator)
    if not usage.gpus:  # a CPU is no faster on wide passes, and wastes more on masked cells
        return usage
    if _is_pipeline(usage, estimator):  # passes stay narrow, so that a short prompt makes several
        return _lengthened(usage, estimator)
    return _pinned(_widened(settings, usage, estimator))


def _is_pipeline(usage: MemoryUsage, estimator: Estimator) -> bool:
    """Whether each GPU can work on another pass, for which they must hold the whole model."""
    settings = usage.settings
    by_layers = len(usage.gpus) > 1 and settings.split_mode == "layer"
    all_layers = not 0 < (settings.n_gpu_layers or 0) <= estimator.n_layers
    return by_layers and all_layers and settings.kv_offload and not experts_on_cpu(settings)


def _lengthened(usage: MemoryUsage, estimator: Estimator) -> MemoryUsage:
    """A drafter reads what each batch leaves, and so waits for the pipeline to run empty."""
    settings = usage.settings
    size = min(PASSES_A_GPU * (len(usage.gpus) - 1) * settings.n_ubatch, usage.n_ctx)
    is_drained = estimator.drafts(settings).reads_model
    if settings.batch_size or not is_drained or size <= settings.n_batch:
        return usage
    long = estimator.measure(settings.model_copy(update={"batch_size": size}))
    return long if not long.shortage and _leaves_margins(long) else usage


def _widened(settings: ModelSettings, usage: MemoryUsage, estimator: Estimator) -> MemoryUsage:
    width = min(settings.n_batch, LARGE_UBATCH)
    if settings.ubatch_size or usage.shortage or usage.n_ctx < LONG or width <= settings.n_ubatch:
        return usage
    uploads = experts_on_cpu(usage.settings)
    wide = _placed(settings.model_copy(update={"ubatch_size": width}), estimator)
    may_change = {"ubatch_size", "tensor_split"}
    # Each pass uploads the experts that are on the CPU, so wide ones are worth moving a few more.
    if uploads and wide.n_ctx >= min(usage.n_ctx, FOR_AGENTS):
        may_change |= {"n_cpu_moe", "ctx_size"}
    fits = not wide.shortage and _leaves_margins(wide) and _leaves_ram(wide)
    is_free = changes_of(wide.settings, usage.settings).keys() <= may_change
    return wide if fits and is_free else usage


def _pinned(usage: MemoryUsage) -> MemoryUsage:
    """Experts that are read and not mapped lie in pinned RAM, from which uploads are fastest."""
    settings, shared = usage.settings, usage.machine.ram_places
    cards = [gpu for gpu in usage.gpus if gpu.name not in shared and gpu.backend != "RPC"]
    is_unset = load_mode(settings) == "auto" and not (settings.load_mode or settings.no_host)
    if not (cards and is_unset and experts_on_cpu(settings)):
        return usage
    pinned = dataclasses.replace(usage, settings=settings.model_copy(update={"load_mode": "none"}))
    return pinned if pinned.spare_ram >= BESIDE_PINNED and _leaves_ram(pinned) else usage


def _placed(settings: ModelSettings, estimator: Estimator) -> MemoryUsage:
    def attempt(change: Change) -> MemoryUsage:
        return _balanced(settings.model_copy(update=change), estimator)

    def within_ram(longest: int, placement: Change) -> MemoryUsage:
        lengths = _contexts(settings, longest, settings.fit_ctx or BEFORE_LAYERS)
        changes = [placement | {"ctx_size": length} for length in lengths]
        usage = _first(changes, attempt, _leaves_ram)
        if usage.shortage:
            changes = [placement | {"ctx_size": n} for n in _contexts(settings, lengths[-1], STEP)]
            return _first(changes, attempt, lambda usage: not usage.shortage)
        return usage

    longest = natural_context(settings, estimator)
    if not estimator.machine.gpus_for(settings):
        return within_ram(longest, {})
    lengths = _contexts(settings, longest, settings.fit_ctx or BEFORE_LAYERS)
    longest = _first([{"ctx_size": n} for n in lengths], attempt, _leaves_ram).n_ctx
    for stage in _retreats(settings, estimator, longest):
        if _leaves_margins(usage := _first(stage, attempt, _leaves_margins)):
            break
    return within_ram(usage.n_ctx, changes_of(usage.settings, settings))


def nearest(settings: ModelSettings, estimator: Estimator) -> MemoryUsage | None:
    """For settings that cannot fit: what does, with as few of them given up as will do."""
    context: Change = {"ctx_size": None, "fit_ctx": None}
    for given_up in (context, PLACEMENT, context | PLACEMENT):
        usage = fitted(settings.model_copy(update=given_up), estimator)
        if not usage.shortage:
            return usage
    return None


def natural_context(settings: ModelSettings, estimator: Estimator) -> int:
    """As given, or enough for one request of the longest length that the model knows."""
    if settings.ctx_size:
        return settings.ctx_size
    length = settings.stretched(estimator.n_ctx_train or BEFORE_LAYERS)
    if settings.kv_unified_per_slot or not settings.kv_unified:
        length = (settings.kv_unified_per_slot or length) * (settings.parallel or DEFAULT_SLOTS)
    return min(length, LONGEST)


def changes_of(after: ModelSettings, before: ModelSettings) -> Change:
    return {name: value for name, value in after if value != getattr(before, name)}


def _retreats(
    settings: ModelSettings, estimator: Estimator, longest: int
) -> Iterator[list[Change]]:
    """Every way to run, from the best, in stages. Within one, each way needs less GPU memory."""

    def shorter(change: Change, floor: int) -> list[Change]:
        return [change | {"ctx_size": n} for n in _contexts(settings, change["ctx_size"], floor)]

    def then_fewer_slots(stage: list[Change]) -> list[Change]:
        may_go = not settings.parallel and estimator.is_stateful(settings)  # or they cost nothing
        return stage + [stage[-1] | {"parallel": count} for count in FEWER_SLOTS if may_go]

    whole: Change = {"ctx_size": longest}
    for_agents = max(FOR_AGENTS, settings.fit_ctx or 0)
    yield (stage := then_fewer_slots(shorter(whole, for_agents)))
    if settings.spec_type == ("auto",) and estimator.drafts(settings).builtin_head:
        yield (stage := then_fewer_slots(shorter(whole | {"spec_type": WITHOUT_MTP}, for_agents)))
    yield (stage := shorter(stage[-1], settings.fit_ctx or BEFORE_EXPERTS))
    is_placed = settings.cpu_moe or settings.n_cpu_moe or settings.override_tensor
    if estimator.expert_layers and not is_placed:
        # Once any have to move, a few layers more are a small price for the slots and the context.
        roomy = shorter(whole, settings.fit_ctx or FOR_AGENTS)[-1]
        stage = then_fewer_slots([roomy | {"n_cpu_moe": i + 1} for i in estimator.expert_layers])
        yield stage
    stage = shorter(stage[-1], settings.fit_ctx or BEFORE_LAYERS)
    if settings.n_gpu_layers is None:
        stage += [stage[-1] | {"n_gpu_layers": count} for count in range(estimator.n_layers, 0, -1)]
        if not (settings.device or settings.rpc or settings.override_tensor):
            yield [*stage, whole | {"device": ("none",)}]
            return
    yield stage + shorter(stage[-1], BEFORE_MARGIN)


def _contexts(settings: ModelSettings, longest: int, floor: int) -> list[int]:
    if settings.ctx_size:
        return [settings.ctx_size]
    return [longest, *range((longest - 1) // STEP * STEP, floor - 1, -STEP)]


def _first(
    changes: Sequence[Change],
    attempt: Callable[[Change], MemoryUsage],
    good: Callable[[MemoryUsage], bool],
) -> MemoryUsage:
    """The first that is good, or else the last. Usually that is the very first."""
    if good(usage := attempt(changes[0])) or len(changes) == 1:
        return usage
    if not good(usage := attempt(changes[-1])):
        return usage
    index = bisect.bisect_left(changes, True, 1, len(changes) - 1, key=lambda c: good(attempt(c)))
    return attempt(changes[index])


def _balanced(settings: ModelSettings, estimator: Estimator) -> MemoryUsage:
    usage = estimator.measure(settings)
    if len(usage.gpus) < 2 or settings.tensor_split or settings.split_mode != "layer":
        return usage
    fixed = usage.parts["compute"] + usage.projector
    room = [max(usage.room(gpu) - fixed[gpu.name], 1) for gpu in usage.gpus]
    split = balance(usage.offloaded, room)
    return estimator.measure(settings.model_copy(update={"tensor_split": split}))


def _leaves_margins(usage: MemoryUsage) -> bool:
    return not usage.tight


def _leaves_ram(usage: MemoryUsage) -> bool:
    """As much again as the context takes must stay free, for the prompt cache."""
    return usage.spare_ram >= min(usage.working_ram, PROMPT_CACHE)
