"""Measure prompt and generation speed by device and depth, in llama-bench's table."""

import json
import statistics
import sys
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

from rich.console import Console
from rich.progress import Progress

from slotwise import models
from slotwise.backend import devices
from slotwise.backend.context import Context, ContextShape
from slotwise.backend.model import Model
from slotwise.cli import arguments, precedence
from slotwise.core.errors import StartupError
from slotwise.core.messages import Json
from slotwise.core.settings import ModelSettings, Settings, engine
from slotwise.core.settings.engine import Devices, Source
from slotwise.core.settings.flag import Count, Listed, Positive, flag, meaning
from slotwise.core.settings.serving import Logs
from slotwise.models import speed
from slotwise.models.plan import fit_one

COLUMNS = ("model", "size", "params", "backend", "ngl", "dev", "threads", "test", "t/s")
LINE = "| {:<30} | {:>10} | {:>10} | {:<10} | {:>3} | {:<12} | {:>7} | {:>15} | {:>20} |"
DASHED = LINE.replace(":", ":-")  # pads each cell with dashes
RULE = DASHED.format("", ":", ":", "", ":", "", ":", ":", ":")  # a colon aligns to the right


class Flags(Source, Devices, engine.ContextSettings, engine.Rope, Logs):
    """Tests"""

    n_prompt: Listed[Count] = flag((512,), "Prompt lengths; 0 is none.", "-p")
    n_gen: Listed[Count] = flag((128,), "Tokens to generate; 0 is none.", "-n")
    n_depth: Listed[Count] = flag((0,), "Tokens already in the context.", "-d")
    repetitions: Positive = flag(5, "Runs of each test.", "-r")
    device: Listed[str] | None = flag(
        None, "Devices to compare, as in CUDA0,Vulkan0,none. CUDA0/CUDA1 uses both.", "-dev"
    )
    output: Annotated[Literal["md", "json", "jsonl"], meaning(markdown="md")] = flag(
        "md", "The format.", "-o"
    )


def run(words: list[str]) -> int:
    flags = arguments.read(Flags, words, "bench")
    arguments.note_unused(flags, precedence.SERVING, "on a benchmark")
    rows = _measure(flags)
    if flags.output == "json":
        print(json.dumps(list(rows), indent=2))
    else:
        for line in map(json.dumps, rows) if flags.output == "jsonl" else _markdown(rows):
            print(line, flush=True)
    return 0


def _measure(flags: Flags) -> Iterator[Json]:
    """Rows with llama-bench's field names. The model is placed as the server would place it."""
    if not (tests := speed.every_test(flags.n_prompt, flags.n_gen, flags.n_depth)):
        raise StartupError("-p, -n and -d leave nothing to measure")
    given = Settings.of(flags)
    path = models.locate(given)
    choices = [tuple(names.split("/")) for names in flags.device or ()]
    variants = [given.model_copy(update={"device": names}) for names in choices] or [given]
    gpus = [devices.choose(variant) for variant in variants]  # a wrong name fails at once
    n_ctx = max(test.n_depth + test.tokens for test in tests)
    shape = ContextShape(n_ctx, sequences=2, outputs=1)  # `Memory` keeps the second for itself
    total = len(variants) * speed.work(tests, flags.repetitions, flags.warmup)
    with _ProgressBar(total) as bar:
        for variant, chosen in zip(variants, gpus, strict=True):
            settings = fit_one(variant, path, n_ctx)
            with Model(path, settings) as model, Context(model, settings, shape) as context:
                setup = {"model_filename": str(path), **_setup(settings, context, chosen)}
                results = speed.measure(context, tests, flags.repetitions, flags.warmup, bar.add)
                for test, rates in results:
                    spread = statistics.stdev(rates) if len(rates) > 1 else 0.0
                    summary = {"avg_ts": statistics.mean(rates), "stddev_ts": spread}
                    yield {**setup, **test._asdict(), **summary, "samples_ts": rates}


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


def _markdown(rows: Iterable[Json]) -> Iterator[str]:
    for number, row in enumerate(rows):
        if number == 0:  # not sooner, so that a failure prints no empty table
            yield LINE.format(*COLUMNS)
            yield RULE
        size, params = row["model_size"], row["model_n_params"]
        yield LINE.format(
            row["model_type"],
            f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.2f} MiB",
            f"{params / 1e9:.2f} B" if params >= 1e9 else f"{params / 1e6:.2f} M",
            *(row[field] for field in ("backends", "n_gpu_layers", "devices", "n_threads")),
            str(speed.Test(row["n_prompt"], row["n_gen"], row["n_depth"])),
            f"{row['avg_ts']:.2f} ± {row['stddev_ts']:.2f}",
        )
