"""Measure prompt and generation speed for lists of models and settings, as llama-bench does."""

import csv
import json
import logging
import os
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from rich.console import Console
from rich.progress import Progress

from slotwise import models
from slotwise.backend import devices
from slotwise.backend.context import Context, ContextShape
from slotwise.backend.model import Model
from slotwise.cli import arguments, precedence, variants
from slotwise.cli.parse import parse
from slotwise.core.errors import StartupError
from slotwise.core.messages import Json
from slotwise.core.settings import ModelSettings, Settings, engine
from slotwise.core.settings.engine import Devices, Source
from slotwise.core.settings.flag import Count, Listed, Positive, flag, meaning
from slotwise.core.settings.serving import Logs
from slotwise.models import speed
from slotwise.models.plan import fit_one

log = logging.getLogger(__name__)

# Each with its alignment and width.
SETUP_COLUMNS = {"model": "<30", "size": ">10", "params": ">10", "backend": "<10", "ngl": ">3"}
SETUP_COLUMNS |= {"dev": "<12", "threads": ">7"}
RESULT_COLUMNS = {"test": ">15", "t/s": ">20"}
HAVE_COLUMNS = {"model", "n_gpu_layers", "threads"}


class Flags(Source, Devices, engine.ContextSettings, engine.Rope, Logs):
    """Tests"""

    n_prompt: Listed[Count] = flag((512,), "Prompt lengths; 0 is none.", "-p")
    n_gen: Listed[Count] = flag((128,), "Tokens to generate; 0 is none.", "-n")
    n_depth: Listed[Count] = flag((0,), "Tokens already in the context.", "-d")
    repetitions: Positive = flag(5, "Runs of each test.", "-r")
    device: Listed[str] | None = flag(
        None, "Devices to compare, as in CUDA0,Vulkan0,none. CUDA0/CUDA1 uses both.", "-dev"
    )
    mmap: bool | None = flag(None, "Map the model's file, as in -mmp 0,1.", "-mmp")
    output: Annotated[Literal["md", "csv", "json", "jsonl"], meaning(markdown="md")] = flag(
        "md", "The format.", "-o"
    )


class Case(NamedTuple):
    settings: Settings
    path: Path
    gpus: list[devices.Device]
    labels: dict[str, str]  # the values that tell it from the others, where no column does


def run(words: list[str]) -> int:
    lines, varied = variants.expand(Flags, words)
    flags = arguments.read(Flags, lines[0], "bench")
    arguments.note_unused(flags, precedence.SERVING, "on a benchmark")
    if not (tests := speed.every_test(flags.n_prompt, flags.n_gen, flags.n_depth)):
        raise StartupError("-p, -n and -d leave nothing to measure")
    # Every value, file and device is checked before the first run.
    combinations = [parse(Flags, line, os.environ).settings for line in lines]
    cases = [case for each in combinations for case in _cases(each, varied)]
    failed: list[Case] = []
    rows = _measure(cases, tests, flags, failed)
    if flags.output == "json":
        print(json.dumps(list(rows), indent=2))
    elif flags.output == "csv":
        _write_csv(rows)
    else:
        for line in map(json.dumps, rows) if flags.output == "jsonl" else _markdown(rows, cases):
            print(line, flush=True)
    return 1 if failed else 0


def _cases(flags: Flags, varied: list[str]) -> Iterator[Case]:
    given = Settings.of(flags)
    path = models.locate(given)
    labels = {field: str(getattr(given, field)) for field in varied if field not in HAVE_COLUMNS}
    if "model" in varied:
        labels = {"file": path.name, **labels}
    choices = [tuple(names.split("/")) for names in flags.device or ()]
    for settings in [given.model_copy(update={"device": names}) for names in choices] or [given]:
        yield Case(settings, path, devices.choose(settings), labels)


def _measure(
    cases: list[Case], tests: list[speed.Test], flags: Flags, failed: list[Case]
) -> Iterator[Json]:
    """A case that cannot run, such as one that does not fit, spares the rest of the table."""
    with _ProgressBar(len(cases) * speed.work(tests, flags.repetitions, flags.warmup)) as bar:
        for case in cases:
            try:
                yield from _rows(case, tests, flags.repetitions, bar.add)
            except StartupError as error:
                if len(cases) == 1:
                    raise
                failed.append(case)
                labels = (f"{name} {value}" for name, value in case.labels.items())
                log.error("left out %s: %s", ", ".join(labels) or "one case", error)


def _rows(
    case: Case, tests: list[speed.Test], repetitions: int, advance: Callable[[int], None]
) -> Iterator[Json]:
    """With llama-bench's field names. The model is placed as the server would place it."""
    n_ctx = max(test.n_depth + test.tokens for test in tests)
    shape = ContextShape(n_ctx, sequences=2, outputs=1)  # `Memory` keeps the second for itself
    settings = fit_one(case.settings, case.path, n_ctx)
    with Model(case.path, settings) as model, Context(model, settings, shape) as context:
        setup = {"model_filename": str(case.path), **_setup(settings, context, case.gpus)}
        for test, rates in speed.measure(context, tests, repetitions, settings.warmup, advance):
            spread = statistics.stdev(rates) if len(rates) > 1 else 0.0
            summary = {"avg_ts": statistics.mean(rates), "stddev_ts": spread}
            yield {**case.labels, **setup, **test._asdict(), **summary, "samples_ts": rates}


class _ProgressBar(Progress):
    """Drawn only between batches: a thread that drew it would take a core from the model."""

    def __init__(self, total: int) -> None:
        console = Console(stderr=True)
        super().__init__(
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
            disable=not console.is_terminal,
        )
        self.add_task("Measuring", total=total)

    def add(self, tokens: int) -> None:
        (task,) = self.tasks
        before = int(task.percentage)
        self.advance(task.id, tokens)
        if int(task.percentage) > before:
            self.refresh()


def _setup(settings: ModelSettings, context: Context, gpus: list[devices.Device]) -> Json:
    model = context.model
    layers = -1 if settings.n_gpu_layers is None else settings.n_gpu_layers
    return {
        "cpu_info": devices.cpu().description,
        "gpu_info": ", ".join(gpu.description for gpu in gpus),
        "backends": ",".join(dict.fromkeys(gpu.backend for gpu in gpus)) or "CPU",
        "devices": "/".join(model.devices),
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


def _write_csv(rows: Iterable[Json]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    for number, row in enumerate(rows):
        del row["samples_ts"]
        writer.writerows([row, row.values()] if number == 0 else [row.values()])
        sys.stdout.flush()


def _markdown(rows: Iterable[Json], cases: list[Case]) -> Iterator[str]:
    labels = {
        name: f"<{max(len(name), *(len(case.labels[name]) for case in cases))}"
        for name in cases[0].labels
    }
    columns = SETUP_COLUMNS | labels | RESULT_COLUMNS

    def line(cells: Iterable[object], fill: str = " ") -> str:
        padded = map(format, map(str, cells), (fill + layout for layout in columns.values()))
        return f"| {' | '.join(padded)} |"

    for number, row in enumerate(rows):
        if number == 0:  # not sooner, so that a failure prints no empty table
            yield line(columns)
            yield line((":" if ">" in layout else "" for layout in columns.values()), fill="-")
        size, params = row["model_size"], row["model_n_params"]
        cells = [
            row["model_type"],
            f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.2f} MiB",
            f"{params / 1e9:.2f} B" if params >= 1e9 else f"{params / 1e6:.2f} M",
            *(row[name] for name in ("backends", "n_gpu_layers", "devices", "n_threads", *labels)),
            speed.Test(row["n_prompt"], row["n_gen"], row["n_depth"]),
            f"{row['avg_ts']:.2f} ± {row['stddev_ts']:.2f}",
        ]
        yield line(cells)
