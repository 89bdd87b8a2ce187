"""Fit a model into a machine's memory, without loading its weights."""

import logging
from pathlib import Path

from slotwise.backend import build, devices
from slotwise.core.errors import StartupError
from slotwise.core.settings import ModelSettings
from slotwise.models.plan import report, search
from slotwise.models.plan.estimate import Estimator
from slotwise.models.plan.machine import Machine
from slotwise.models.plan.usage import MemoryUsage

log = logging.getLogger(__name__)


def fit(settings: ModelSettings, path: Path, reserved: int = 0) -> ModelSettings:
    """The settings with the context size and the placement filled in."""
    warn_of_devices(settings)
    with Estimator(settings, path, Machine.here(settings, reserved)) as estimator:
        natural = search.natural_context(settings, estimator)
        if settings.fit == "off":
            return settings.model_copy(update={"ctx_size": natural})
        usage = search.fitted(settings, estimator)
        if usage.shortage:
            refusal = report.refusal(usage, search.nearest(settings, estimator))
            raise StartupError(f"{refusal} (--fit off skips this check)")
    _report(settings.model_copy(update={"ctx_size": natural}), usage)
    return usage.settings


def fit_one(settings: ModelSettings, path: Path, n_ctx: int) -> ModelSettings:
    """For a single sequence of `n_ctx` tokens, with no drafts."""
    alone = {"ctx_size": n_ctx, "parallel": 1, "spec_type": ("none",)}
    alone["ubatch_size"] = settings.n_ubatch
    return fit(settings.model_copy(update=alone), path)


def warn_of_devices(settings: ModelSettings) -> None:
    """A model must never end up on the CPU, or on a suspect build, without a word."""
    if settings.device == ("none",) or settings.n_gpu_layers == 0:
        return
    if warning := build.unused_gpu() or build.suspicion():
        log.warning("%s", warning)
    elif settings.n_gpu_layers and not devices.choose(settings):
        log.warning("--n-gpu-layers has no effect: there is no GPU")


def _report(ideal: ModelSettings, usage: MemoryUsage) -> None:
    """Giving anything up is worth a line, and giving up speed is worth a warning."""
    changes = search.changes_of(usage.settings, ideal)
    for name in "batch_size", "ubatch_size":  # which only ever grow
        changes.pop(name, None)
    if changes.keys() & {"n_gpu_layers", "device"}:
        message = "the GPU is too full for all layers, so this is slow: running with %s"
        log.warning(message, report.flags(usage.settings))
    elif changes:
        log.info("fitted to the free memory: %s", report.flags(usage.settings))
    for caution in report.cautions(usage):
        log.warning("%s", caution)
