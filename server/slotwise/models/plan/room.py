"""Whether a model fits beside those that are loaded."""

from pathlib import Path

from slotwise.core.settings import ModelSettings
from slotwise.models import kinds
from slotwise.models.header import read_header
from slotwise.models.plan import search
from slotwise.models.plan.estimate import Estimator
from slotwise.models.plan.machine import RAM, Machine


def lacking(settings: ModelSettings, path: Path, reserved: int) -> list[str]:
    """The places that are too full for it to run at full speed, with a context fit for an agent.

    Raises StartupError for a model that llama.cpp cannot load, so that none makes way for it.
    """
    with Estimator(settings, path, Machine.here(settings, reserved)) as estimator:
        if settings.embeddings:
            n_ctx = kinds.longest_input(settings, kinds.metadata_of(settings, read_header(path)))
        else:
            natural = search.natural_context(settings, estimator)
            n_ctx = settings.ctx_size or min(natural, settings.fit_ctx or search.BEFORE_EXPERTS)
        usage = estimator.measure(settings.model_copy(update={"ctx_size": n_ctx}))
    if settings.fit == "off":
        return []
    ram_places = usage.machine.ram_places
    full = [RAM if gpu.name in ram_places else gpu.name for gpu in usage.tight]
    return [*full, RAM] if usage.in_ram > usage.machine.ram_free else full
