"""A plan for a model on the hub, and which of its quants fit, from their headers alone."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import msgspec

from slotwise.core.errors import StartupError
from slotwise.core.settings import ModelSettings
from slotwise.models import names
from slotwise.models.header import parts
from slotwise.models.names import Reference
from slotwise.models.plan import report, search
from slotwise.models.plan.estimate import Estimator
from slotwise.models.plan.machine import Machine
from slotwise.models.plan.report import PlanReport, Quant
from slotwise.models.remote import HubError, Revision
from slotwise.models.source import checked, draft_reference, drafter_kinds

CONNECTIONS = 4


def remote_report(settings: ModelSettings, machine: Machine) -> PlanReport | None:
    """None where only files on disk can tell: the hub is out of reach, or has no GGUF."""
    if not settings.hf_repo or settings.offline:
        return None
    wanted = Reference.parse(settings.hf_repo, settings.hf_file)
    try:
        revision = Revision(wanted, settings.hf_token)
    except HubError:
        return None
    if not names.models(revision.names):
        return None
    file = names.choose(wanted, revision.names)
    with tempfile.TemporaryDirectory(prefix="slotwise-") as scratch:
        folder = Path(scratch)
        model = wanted._replace(file=file)
        draft = _draft(settings, revision, model, folder / "draft")
        projector = _projector(settings, revision, model, folder / "projector")
        settings = settings.model_copy(update={"spec_draft_model": draft, "mmproj": projector})
        is_named = wanted.quant or wanted.file
        quants = [] if is_named else _survey(revision, settings, machine, folder / "model")
        plan = report.report(settings, revision.hollow(folder / "model", file), machine)
    return msgspec.structs.replace(plan, model=f"{wanted.repo}: {file}", quants=quants)


def _draft(
    settings: ModelSettings, revision: Revision, wanted: Reference, folder: Path
) -> Path | None:
    """What `locate_draft` would download for the wanted model."""
    if own := draft_reference(settings):
        wanted, revision = own, Revision(own, settings.hf_token)
    elif settings.spec_draft_model:
        return checked(settings.spec_draft_model)
    for kind in drafter_kinds(settings):
        if name := names.choose_companion(wanted, revision.names, kind):
            return revision.hollow(folder, name)
    return revision.hollow(folder, names.choose(own, revision.names)) if own else None


def _projector(
    settings: ModelSettings, revision: Revision, wanted: Reference, folder: Path
) -> Path | None:
    if settings.mmproj or not settings.mmproj_auto:
        return settings.projector and checked(settings.projector)
    name = names.choose_companion(wanted, revision.names, "mmproj")
    return revision.hollow(folder, name) if name else None


def _survey(
    revision: Revision, settings: ModelSettings, machine: Machine, folder: Path
) -> list[Quant]:
    """Smallest first."""
    files = set(revision.names)
    whole = [name for name in names.models(files) if files >= set(parts(name))]
    quants, pool = [], ThreadPoolExecutor(CONNECTIONS)
    try:
        for name, path in zip(
            whole, pool.map(partial(revision.hollow, folder), whole), strict=True
        ):
            size = sum(revision.file(part).size for part in parts(name))
            quants.append(quant := Quant(names.tag(name, files), name, size))
            try:
                _judge(quant, checked(path), settings, machine)
            except StartupError as error:
                cause = str(error).rpartition(path.name)[2]
                quant.note = cause.partition(";")[0].lstrip(": ")
    finally:
        pool.shutdown(cancel_futures=True)
    return sorted(quants, key=lambda quant: quant.size)


def _judge(quant: Quant, path: Path, settings: ModelSettings, machine: Machine) -> None:
    with Estimator(settings, path, machine) as estimator:
        usage = report.planned(settings, estimator)
    if usage.shortage:
        quant.note = "too large"
        return
    quant.fits, quant.context, quant.flags = True, usage.n_ctx, report.placement(usage.settings)
    if usage.in_ram > machine.ram_free:
        quant.note = "slow: larger than the free RAM"
    elif search.changes_of(usage.settings, settings).keys() & {"n_gpu_layers", "device"}:
        quant.note = "slow: layers on the CPU"
