"""Check the build and the devices, and compare each device's output with the CPU's."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from slotwise import models
from slotwise.backend import build, devices
from slotwise.backend.context import Context, ContextShape, Rows
from slotwise.backend.model import Model
from slotwise.cli import arguments, precedence
from slotwise.core import child
from slotwise.core.errors import StartupError
from slotwise.core.settings import Settings, engine
from slotwise.core.settings.engine import Devices, Source
from slotwise.core.settings.serving import Logs
from slotwise.engine.embedding import Embedder
from slotwise.models import checkup, kinds, plan
from slotwise.models.checkup import Predictions
from slotwise.models.header import read_header

T = TypeVar("T")
Reading = Predictions | Rows  # of a model that generates, or of one that embeds or ranks

BATCHED, STEPPED = 64, 8  # GPUs switch to their batch kernels by 32 tokens
SHAPE = ContextShape(n_ctx=256, sequences=1, outputs=BATCHED)
# A server's flags could keep the model off a device under test, so these keep their defaults.
PLACEMENT = {"n_gpu_layers", "split_mode", "tensor_split", "main_gpu", "override_tensor", "fit"}
KIND = {"embeddings", "pooling", "reranking"}
EMBEDDING_TOLERANCE = 0.1  # as a share of the CPU's vectors' length


class Flags(Source, Devices, engine.ContextSettings, engine.Rope, Logs):
    """All that `doctor` reads."""


class _DeviceFailure(StartupError):
    """llama.cpp broke down. Any other StartupError is a refusal, and blames no device."""


def run(words: list[str]) -> int:
    flags = arguments.read(Flags, words, "doctor")
    unused_flags = {*precedence.SERVING, *PLACEMENT, "warmup"} - KIND
    arguments.note_unused(flags, unused_flags, "on a check-up")
    settings = Settings.of(flags, without=PLACEMENT)
    path = models.locate(settings)
    settings = kinds.recognised(settings, read_header(path))
    facts, names, unused = _in_child(_inventory, settings)
    for name, fact in [*facts, ("Model", str(path))]:
        _print_row(name, fact)
    print()

    faults = [unused] if unused else []
    reference = None
    for name in ["CPU", *names]:
        try:
            reading = _in_child(_run_on_device, settings, path, name)
            passed, finding = _judge(reading, reference)
        except _DeviceFailure as error:
            passed, finding = False, str(error)
        except StartupError as error:
            _print_row(name, f"NOT TESTED: {error}")
            faults.append(f"{name} could not be tested.")
            continue
        _print_row(name, f"{'ok' if passed else 'FAILED'}: {finding}")
        if name == "CPU" and passed:
            reference = reading
        elif not passed:
            faults.append(_diagnosis(name, cpu_passed=reference is not None))
    print("\nVerdict:", " ".join(dict.fromkeys(faults)) or "all is well.")
    return 1 if faults else 0


def _judge(reading: Reading, reference: Any) -> tuple[bool, str]:
    if isinstance(reading, Predictions):
        return _judge_predictions(reading, reference)
    if not np.isfinite(reading).all():
        return False, "its embeddings are NaN or infinite"
    if reference is None:
        return True, "its embeddings are finite"
    error = np.linalg.norm(reading - reference) / max(float(np.linalg.norm(reference)), 1.0)
    finding = f"it differs from the CPU by {error:.1%}; the limit is {EMBEDDING_TOLERANCE:.0%}"
    return bool(error <= EMBEDDING_TOLERANCE), finding


def _judge_predictions(reading: Predictions, reference: Predictions | None) -> tuple[bool, str]:
    if not reading.is_finite:
        return False, "its logits are NaN or infinite"
    if reading.is_noise:
        return False, "it predicts plain English no better than chance"
    if reference is None:
        return True, "it predicts plain English"
    divergence = reading.divergence(reference)
    finding = f"it diverges from the CPU by {divergence:.4f} nats; the limit is {checkup.TOLERANCE}"
    return divergence <= checkup.TOLERANCE, finding


def _diagnosis(name: str, *, cpu_passed: bool) -> str:
    if cpu_passed:
        return f"The file is sound, and {name} is not: try another driver, toolkit or backend."
    if name == "CPU":
        return "The model fails on the CPU, so suspect the file: download it again."
    return f"It fails on {name}."


def _print_row(name: str, text: str) -> None:
    print(f"{name:13} {text}", flush=True)


def _inventory(settings: Settings) -> tuple[list[tuple[str, str]], list[str], str | None]:
    """What there is to say about the build, the devices to test, and any GPU that goes unused."""
    found = devices.accelerators(settings.rpc)
    facts = [*build.description().items(), ("Processor", devices.cpu().description)]
    facts += [("Device", str(device)) for device in found]
    tested = devices.choose(settings) if settings.device else found
    return facts, [device.name for device in tested], build.unused_gpu()


def _run_on_device(settings: Settings, path: Path, name: str) -> Reading:
    """On one device, with as much of the model on it as fits."""
    device = "none" if name == "CPU" else name
    settings = settings.model_copy(update={"device": (device,), "ctx_size": SHAPE.n_ctx})
    if settings.embeddings:
        with Model(path, settings) as model, closing(Embedder(model, settings)) as embedder:
            tokens = model.vocabulary.tokenize(checkup.TEXT, add_special=True)[: embedder.n_ctx]
            return embedder.embed([tokens], [len(tokens) // 2])[0]
    placed = plan.fit_one(settings, path, SHAPE.n_ctx)
    with Model(path, placed) as model, Context(model, placed, SHAPE) as context:
        return checkup.read(context, BATCHED, STEPPED)


def _in_child(work: Callable[..., T], settings: Settings, *given: object) -> T:
    """In a process of its own, because a faulty device or driver takes its process down."""
    try:
        return cast(T, child.call(__name__, work, settings, *given))
    except child.Died:
        raise _DeviceFailure("llama.cpp crashed") from None
    except RuntimeError as error:
        raise _DeviceFailure(str(error)) from None


def _work_with_logs(work: Callable[..., T], settings: Settings, *given: object) -> T:
    settings.start_logging(spare_stdout=True)
    return work(settings, *given)


if __name__ == "__main__":
    child.answer(_work_with_logs)
