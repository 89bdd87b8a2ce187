"""Say what goes where in memory, and which flags fit best, without loading weights."""

import dataclasses
import itertools
import re
from typing import Annotated, Any

import msgspec
from pydantic import BeforeValidator, Field
from rich import box
from rich.console import Console
from rich.table import Table

from slotwise.cli import arguments, tables
from slotwise.core.errors import StartupError
from slotwise.core.settings import Settings, engine
from slotwise.core.settings.adapters import Lora
from slotwise.core.settings.engine import Devices, Source
from slotwise.core.settings.flag import Listed, flag
from slotwise.core.settings.images import Images
from slotwise.core.settings.serving import Logs
from slotwise.core.text import amount
from slotwise.models.plan.machine import Machine, imagined_gpus
from slotwise.models.plan.report import PlanReport, report
from slotwise.models.resolve import located


def _size(text: Any) -> int:
    if not (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([MGT])(?:i?B)?", str(text), re.I)):
        raise ValueError("expected a size with its unit, such as 16G or 512M")
    return int(float(match[1]) * {"M": 2**20, "G": 2**30, "T": 2**40}[match[2].upper()])


MemorySize = Annotated[int, BeforeValidator(_size), Field(gt=0)]


class Flags(
    Source,
    Devices,
    engine.ContextSettings,
    engine.Rope,
    engine.SpeculationSettings,
    Images,
    Lora,
    Logs,
):
    """Planning"""

    vram: Listed[MemorySize] = flag(
        (), "Plan for GPUs of these sizes, such as 16G or 24G,24G.", repeat=True
    )
    ram: MemorySize | None = flag(None, "Plan for this much RAM, such as 64G.")
    unified_memory: bool = flag(False, "Plan for one GPU that shares the RAM.")
    as_json: bool = flag(False, "Print JSON, with sizes in bytes.", "--json")


def run(words: list[str]) -> int:
    flags = arguments.read(Flags, words, "plan")
    unplanned = ["image_cache", "media_path", "media_allow_private_urls", "lora_init_without_apply"]
    arguments.note_unused(flags, unplanned, "on a plan")

    from slotwise.models.plan.survey import remote_report  # which imports the hub's client

    settings = Settings.of(flags)
    machine = _as_described(Machine.here(settings), flags)
    plan = remote_report(settings, machine) or _local_report(settings, machine)
    if flags.as_json:
        print(msgspec.json.format(msgspec.json.encode(plan)).decode())
    else:
        _show(plan, Console(markup=False, highlight=False, emoji=False))
    return 0 if plan.fits else 1


def _local_report(settings: Settings, machine: Machine) -> PlanReport:
    return report(*located(settings), machine)


def _as_described(machine: Machine, flags: Flags) -> Machine:
    if flags.ram:
        machine = dataclasses.replace(machine, ram_free=flags.ram, ram_total=flags.ram)
    if flags.unified_memory and len(flags.vram) > 1:
        raise StartupError("--unified-memory is one GPU, so --vram takes one size")
    if flags.vram or flags.unified_memory:
        gpus = imagined_gpus(flags.vram or [machine.ram_free], integrated=flags.unified_memory)
        machine = dataclasses.replace(machine, gpus=gpus)
    return machine


def _show(plan: PlanReport, console: Console) -> None:
    if plan.quants:
        rows = [
            (q.name, amount(q.size), f"{q.context:,}" if q.fits else "-", q.flags, q.note)
            for q in plan.quants
        ]
        tables.show(["quant", "size", "context", "flags", ""], rows, right={"size", "context"})
        print(flush=True)
    console.print(plan.model, soft_wrap=True)
    console.print(_memory_table(plan))
    if plan.beyond_llama_server:
        console.print("GPU memory beyond llama-server's with the same flags, and what it buys:")
    for extra in plan.beyond_llama_server:
        console.print(f"{amount(extra.size):>12}  {extra.buys}", soft_wrap=True)
    for name in plan.shared_with_ram:
        console.print(f"{name} takes its memory out of the RAM.")
    cache = f"{amount(plan.spare_ram)} of RAM is left for the prompt cache"
    if plan.checkpoint:
        cache += f", whose checkpoints take {amount(plan.checkpoint)} each"
    console.print(f"{cache}.")
    console.print("\nAll memory by context and KV cache type (-ctk and -ctv):")
    console.print(_context_table(plan))
    console.print(plan.refusal or f"Best fit: {plan.flags}", soft_wrap=True)
    for caution in plan.cautions:
        console.print(f"Warning: {caution}", soft_wrap=True)


def _memory_table(plan: PlanReport) -> Table:
    table = _table("", *plan.free)
    for name, row in {**plan.memory, "total": plan.total, "free": plan.free}.items():
        cells = (amount(size) if size else "-" for size in row.values())
        table.add_row(name, *cells, style="bold" if name == "total" else "")
    return table


def _context_table(plan: PlanReport) -> Table:
    table = _table("context", *dict.fromkeys(option.cache_type for option in plan.options))
    for context, row in itertools.groupby(plan.options, lambda option: option.context):
        cells = (
            f"{amount(option.total)}\n{option.placement if option.fits else 'too large'}"
            for option in row
        )
        table.add_row(f"{context // 1024}K", *map(str.strip, cells))
    return table


def _table(first: str, *columns: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD)
    for name in columns:
        table.add_column(name, justify="right")
    return table
