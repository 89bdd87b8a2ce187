"""Results as Markdown."""

import os
import platform
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from statistics import median

import psutil

from benchmarks.race import Contender, Result
from benchmarks.workload import Metric

WEB_PROCESS_LIMIT = 190  # MiB, which is 200 MB
WORK = ("Workload", "Server", "Rounds", "Prompt tokens computed", "Generated", "Drafts accepted")


def opening(rival: str, options: Sequence[str]) -> str:
    """Ends with the header of the table that `speeds` goes on with."""
    further = f" Run with `{shlex.join(options)}`." if options else ""
    parts = [
        f"{hardware()}; Python {platform.python_version()}; "
        f"llama.cpp from llama-cpp-python {version('llama-cpp-python')}.{further}",
        "Figures are medians. A ratio above 1 favours slotwise; it is the median of the rounds' "
        "ratios, with the lowest and highest in brackets. Tuned is llama-server with the best of "
        "the further flags that were tried. Simulated rows ran on a simulated GPU.",
        table(("Workload", "Measure", "slotwise", rival, "Ratio", "Tuned", "Ratio", "Goal"), ()),
    ]
    return "\n\n".join(parts)


def speeds(result: Result) -> str:
    return lines(speed_rows(result))


def closing(results: Sequence[Result]) -> str:
    web = max(run.resident[0] for result in results for run in result.ours.runs)
    work = table((*WORK, "RAM, MiB"), (row for result in results for row in work_rows(result)))
    return (
        f"{work}\n\nslotwise's web process held at most {web:.0f} MiB at the end of a run "
        f"({verdict(f'under {WEB_PROCESS_LIMIT}', web < WEB_PROCESS_LIMIT)})."
    )


def hardware() -> str:
    cpu = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    memory = psutil.virtual_memory().total / 2**30
    return f"{cpu}, {os.cpu_count()} logical cores, {memory:.0f} GiB, {platform.system()}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return lines([header, ["---"] * len(header), *rows])


def lines(rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def speed_rows(result: Result) -> Iterator[list[str]]:
    for index, metric in enumerate(result.workload.metrics):
        ours = result.ours.median(index)
        cells = [result.workload.label, f"{metric.name}, {metric.unit}", figure(result.ours, index)]
        goals = list(bounds(metric, ours))
        compared = metric.compared and metric.limit is None
        for rival, goal in ((result.same, metric.goal), (result.tuned, metric.tuned_goal)):
            if rival is None:
                cells += ["", ""]
                continue
            ratios = advantages(result, rival, index) if compared else []
            cells += [figure(rival, index), spread(ratios) if ratios else ""]
            if goal is not None:
                whose = " tuned" if rival.flags else ""
                goals.append(verdict(f"{round(goal, 2):g}x{whose}", median(ratios) >= goal))
        yield [*cells, "; ".join(goals)]


def figure(contender: Contender, index: int) -> str:
    return number(contender.median(index)) + (f" (`{contender.flags}`)" if contender.flags else "")


def advantages(result: Result, rival: Contender, index: int) -> list[float]:
    metric = result.workload.metrics[index]
    pairs = zip(result.ours.runs, rival.runs, strict=True)
    return [metric.advantage(ours.figures[index], theirs.figures[index]) for ours, theirs in pairs]


def work_rows(result: Result) -> Iterator[list[str]]:
    for contender in filter(None, (result.ours, result.same, result.tuned)):
        runs = contender.runs
        drafted, accepted = sum(run.drafted for run in runs), sum(run.accepted for run in runs)
        yield [
            result.workload.label,
            contender.label,
            str(len(runs)),
            f"{median(run.computed for run in runs):,.0f}",
            f"{median(sum(run.generated) for run in runs):,.0f}",
            f"{accepted / drafted:.0%} of {drafted / len(runs):,.0f}" if drafted else "",
            f"{median(sum(run.resident) for run in runs):,.0f}",
        ]


def spread(ratios: Sequence[float]) -> str:
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def bounds(metric: Metric, value: float) -> Iterator[str]:
    if metric.limit is not None:
        yield verdict(f"at most {metric.limit:.3g}", value <= metric.limit)
    if metric.floor is not None:
        yield verdict(f"at least {metric.floor:.3g}", value >= metric.floor)


def verdict(goal: str, met: bool) -> str:
    return f"{goal}: {'met' if met else '**missed**'}"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
