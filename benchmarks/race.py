"""Run one workload on each contender in turn, round after round."""

import statistics
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import inputs
from benchmarks.client import RunFailed
from benchmarks.server import Server
from benchmarks.workload import Workload, exactly, message


@dataclass(frozen=True)
class Run:
    figures: Sequence[float]
    prompt_tokens: list[int]  # for each request, as is `generated`
    generated: list[int]
    computed: int
    drafted: int
    accepted: int
    resident: list[float]


@dataclass
class Contender:
    name: str
    program: Sequence[str | Path]
    flags: str = ""
    runs: list[Run] = field(default_factory=list)

    @property
    def label(self) -> str:
        return f"{self.name} {self.flags}".strip()

    def median(self, metric: int) -> float:
        return statistics.median(run.figures[metric] for run in self.runs)


@dataclass(frozen=True)
class Result:
    workload: Workload
    ours: Contender
    same: Contender
    tuned: Contender | None


def race(workload: Workload, rounds: int) -> Result:
    """All tuned flags run in the first round, and only the best of them after it."""
    llama = [inputs.built("llama-server")]
    ours, same = Contender("slotwise", inputs.SLOTWISE), Contender("llama-server", llama)
    tuned = [Contender("llama-server", llama, flags) for flags in workload.tuned]
    for number in range(rounds):
        # The order turns round each time, so that a machine that drifts favours nobody.
        for contender in [same, ours, *tuned][:: -1 if number % 2 else 1]:
            contender.runs.append(measure(workload, contender))
            figures = "  ".join(f"{figure:.4g}" for figure in contender.runs[-1].figures)
            print(f"{workload.name} {number + 1}: {contender.label}: {figures}", file=sys.stderr)
        for rival in (same, *tuned):
            check_equal_work(workload, ours.runs[-1], rival.runs[-1])
        tuned.sort(key=lambda rival: workload.metrics[0].advantage(ours.median(0), rival.median(0)))
        del tuned[1:]
    return Result(workload, ours, same, tuned[0] if tuned else None)


def measure(workload: Workload, contender: Contender) -> Run:
    flags = f"{workload.flags} {contender.flags}".split()
    with tempfile.TemporaryDirectory(prefix="slotwise-bench-") as folder:
        command = [*contender.program, "-m", workload.model(), *flags]
        server = Server(command, workload.env, Path(folder))
        try:
            server.start()
            server.chat(exactly(4, message("user", "Hello.")))
            server.replies.clear()
            return tally(server, workload.run(server))
        except RunFailed as error:
            print(server.log.read_text(errors="replace")[-2000:], file=sys.stderr)
            raise RunFailed(f"{contender.label}: {error}") from error
        finally:
            server.stop()


def tally(server: Server, figures: Sequence[float]) -> Run:
    def total(timing: str) -> int:
        return sum(reply.timing(timing) for reply in server.replies)

    return Run(
        figures,
        prompt_tokens=[reply.prompt_tokens for reply in server.replies],
        generated=[reply.generated for reply in server.replies],
        computed=total("prompt_n"),
        drafted=total("draft_n"),
        accepted=total("draft_n_accepted"),
        resident=server.resident(),
    )


def check_equal_work(workload: Workload, ours: Run, theirs: Run) -> None:
    if ours.prompt_tokens != theirs.prompt_tokens:
        raise RunFailed(f"prompt lengths differ: {ours.prompt_tokens} and {theirs.prompt_tokens}")
    if workload.equal_output and ours.generated != theirs.generated:
        raise RunFailed(f"reply lengths differ: {ours.generated} and {theirs.generated}")
