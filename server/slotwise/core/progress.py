"""How far a long job over many bytes has come: a bar at a terminal, and a few lines in a log."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich import progress as bars
from rich.console import Console

from slotwise.core.text import amount

BETWEEN_LINES = 30  # seconds
WORTH_A_LINE = 2**16  # bytes


@contextlib.contextmanager
def progress(job: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Gives the function that hears of each batch of bytes."""
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = bars.BarColumn(), bars.DownloadColumn(binary_units=True), bars.TransferSpeedColumn()
    bar = bars.Progress(
        *columns,
        bars.TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    task = bar.add_task(job, total=total, completed=done)
    due = time.monotonic() + BETWEEN_LINES

    def advance(size: int) -> None:
        nonlocal due
        bar.advance(task, size)
        if bar.disable and time.monotonic() > due:
            due = time.monotonic() + BETWEEN_LINES
            console.print(f"{job}: {bar.tasks[0].percentage:.0f}%")

    if total >= WORTH_A_LINE:
        console.print(f"{job} ({amount(total)})")
    with bar:
        yield advance
