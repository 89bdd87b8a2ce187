"""Choosing what the user left unset, so that the model fits."""

import bisect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from slotwise.core.settings import ModelSettings
from slotwise.models.layout import DEFAULT_SLOTS
from slotwise.models.plan.estimate import Estimator
from slotwise.models.plan.layers import balance
from slotwise.models.plan.usage import MemoryUsage

Change = dict[str, Any]

STEP = 1024  # between the contexts that are tried
LONGEST = 2**20
BEFORE_EXPERTS = 32768  # the context to keep before experts move to the CPU, which costs little
BEFORE_LAYERS = 8192  # and before whole layers do, which costs much
BEFORE_MARGIN = 4096  # and before a GPU's margin is eaten into, when nothing else may move
WIDE_PASS = 2048  # tokens; the engine measures whether so wide a pass is faster
LONG = 16384  # tokens; the prompts of a shorter context gain little from it
PROMPT_CACHE = 8 * 2**30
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
    usage, width = _placed(settings, estimator), min(settings.batch_size, WIDE_PASS)
    if settings.ubatch_size or usage.shortage or usage.n_ctx < LONG or width <= settings.n_ubatch:
        return usage
    # Each pass uploads the experts that are on the CPU, so wide ones are worth moving a few more.
    may_change = {"ubatch_size", "tensor_split"}
    if usage.settings.n_cpu_moe:
        may_change.add("n_cpu_moe")
    wide = _placed(settings.model_copy(update={"ubatch_size": width}), estimator)
    fits = not wide.shortage and _leaves_margins(wide) and _leaves_ram(wide)
    is_free = changes_of(wide.settings, usage.settings).keys() <= may_change
    return wide if fits and is_free else usage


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
    usage = _first(list(_retreats(settings, estimator, longest)), attempt, _leaves_margins)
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
    return min(length * (1 if settings.kv_unified else settings.parallel or DEFAULT_SLOTS), LONGEST)


def changes_of(after: ModelSettings, before: ModelSettings) -> Change:
    return {name: value for name, value in after if value != getattr(before, name)}


def _retreats(settings: ModelSettings, estimator: Estimator, longest: int) -> Iterator[Change]:
    """Every way to run, from the best. Each needs less GPU memory than the one before."""
    change: Change = {"ctx_size": longest}

    def shorten(floor: int) -> Iterator[Change]:
        for length in _contexts(settings, change["ctx_size"], floor):
            change["ctx_size"] = length
            yield dict(change)

    yield from shorten(settings.fit_ctx or BEFORE_EXPERTS)
    if not (settings.cpu_moe or settings.n_cpu_moe or settings.override_tensor):
        for layer in estimator.expert_layers:
            change["n_cpu_moe"] = layer + 1
            yield dict(change)
    yield from shorten(settings.fit_ctx or BEFORE_LAYERS)
    unasked = settings.spec_type == ("auto",)
    if unasked and estimator.drafts(settings.model_copy(update=change)).mtp:
        change["spec_type"] = WITHOUT_MTP
        yield dict(change)
    if settings.n_gpu_layers is None:
        for count in range(estimator.n_layers, 0, -1):
            change["n_gpu_layers"] = count
            yield dict(change)
        if not (settings.device or settings.rpc or settings.override_tensor):
            yield {"ctx_size": longest, "device": ("none",)}
            return
    yield from shorten(BEFORE_MARGIN)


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
    index = bisect.bisect_left(changes, True, 1, len(changes) - 1, key=lambda c: good(attempt(c)))
    return attempt(changes[index])


def _balanced(settings: ModelSettings, estimator: Estimator) -> MemoryUsage:
    usage = estimator.measure(settings)
    if len(usage.gpus) < 2 or settings.tensor_split or settings.split_mode != "layer":
        return usage
    room = [max(usage.room(gpu) - usage.parts["compute"][gpu.name], 1) for gpu in usage.gpus]
    split = balance(usage.offloaded, room)
    return estimator.measure(settings.model_copy(update={"tensor_split": split}))


def _leaves_margins(usage: MemoryUsage) -> bool:
    return not usage.tight


def _leaves_ram(usage: MemoryUsage) -> bool:
    """As much again as the context takes must stay free, for the prompt cache."""
    return usage.spare_ram >= min(usage.working_ram, PROMPT_CACHE)
