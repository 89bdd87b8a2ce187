"""Speeds as llama-bench reports them: rows with its field names, and its Markdown table."""

import statistics
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress, TaskID

from slotwise.backend import devices
from slotwise.backend.context import Context, Shape
from slotwise.backend.model import Model
from slotwise.core.settings import Settings
from slotwise.models.plan import fit_one
from slotwise.models.speed import Test, measure, work

Row = dict[str, Any]

# Each heading with its width; a negative one aligns to the left.
COLUMNS = {"model": -30, "size": 10, "params": 10, "backend": -10, "ngl": 3, "dev": -12}
COLUMNS |= {"threads": 7, "test": 15, "t/s": 20}


def rows(
    path: Path, contenders: Sequence[Settings], tests: Sequence[Test], repetitions: int
) -> Iterator[Row]:
    """The model is loaded for each contender in turn, placed as the server would place it."""
    gpus = [devices.choose(settings) for settings in contenders]  # a wrong name fails at once
    n_ctx = max(test.n_depth + test.tokens for test in tests)
    total = len(contenders) * work(tests, repetitions, contenders[0].warmup)
    with _progress() as progress:
        task = progress.add_task("Measuring", total=total)
        for given, chosen in zip(contenders, gpus, strict=True):
            settings = fit_one(given, path, n_ctx)
            shape = Shape(n_ctx, sequences=2, outputs=1)  # `Memory` keeps the second for itself
            with Model(path, settings) as model, Context(model, settings, shape) as context:
                setup = _setup(path, settings, context, chosen)
                advance = partial(_advance, progress, task)
                for test, rates in measure(context, tests, repetitions, settings.warmup, advance):
                    spread = statistics.stdev(rates) if repetitions > 1 else 0.0
                    speed = {"avg_ts": statistics.mean(rates), "stddev_ts": spread}
                    yield setup | test._asdict() | speed | {"samples_ts": rates}


def _progress() -> Progress:
    """Drawn only between passes: a thread that drew it would take a core from the model."""
    console = Console(stderr=True)
    return Progress(
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not console.is_terminal,
    )


def _advance(progress: Progress, task: TaskID, tokens: int) -> None:
    before = int(progress.tasks[task].percentage)
    progress.advance(task, tokens)
    if int(progress.tasks[task].percentage) > before:
        progress.refresh()


def _setup(path: Path, settings: Settings, context: Context, gpus: list[devices.Device]) -> Row:
    model = context.model
    layers = -1 if settings.n_gpu_layers is None else settings.n_gpu_layers
    return {
        "cpu_info": devices.cpu().description,
        "gpu_info": ", ".join(gpu.description for gpu in gpus),
        "backends": ",".join(dict.fromkeys(gpu.backend for gpu in gpus)) or "CPU",
        "devices": "/".join(model.devices),
        "model_filename": str(path),
        "model_type": model.description,
        "model_size": model.size_bytes,
        "model_n_params": model.n_params,
        "n_batch": context.n_batch,
        "n_ubatch": context.n_ubatch,
        "n_threads": settings.n_threads,
        "type_k": settings.cache_type_k,
        "type_v": settings.cache_type_v,
        "flash_attn": settings.flash_attn,
        "n_gpu_layers": layers if gpus else 0,
        "n_cpu_moe": model.n_layers if settings.cpu_moe else settings.n_cpu_moe,
    }


def lines(rows: Iterable[Row]) -> Iterator[str]:
    """The header comes with the first row, so that a failure prints no empty table."""
    for number, row in enumerate(rows):
        if number == 0:
            yield _line(COLUMNS)
            yield _line("-" * -w if w < 0 else "-" * (w - 1) + ":" for w in COLUMNS.values())
        yield _line(_cells(row))


def _cells(row: Row) -> list[str]:
    size, params = row["model_size"], row["model_n_params"]
    return [
        row["model_type"],
        f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.2f} MiB",
        f"{params / 1e9:.2f} B" if params >= 1e9 else f"{params / 1e6:.2f} M",
        row["backends"],
        str(row["n_gpu_layers"]),
        row["devices"],
        str(row["n_threads"]),
        str(Test(*(row[field] for field in Test._fields))),
        f"{row['avg_ts']:.2f} ± {row['stddev_ts']:.2f}",
    ]


def _line(cells: Iterable[str]) -> str:
    pairs = zip(cells, COLUMNS.values(), strict=True)
    padded = (cell.ljust(-width) if width < 0 else cell.rjust(width) for cell, width in pairs)
    return f"| {' | '.join(padded)} |"
