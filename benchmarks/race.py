"""Run one workload on each contender in turn, round after round."""

import statistics
import sys
import tempfile
import time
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

    def __str__(self) -> str:
        figures = ", ".join(f"{figure:.4g}" for figure in self.figures)
        drafts = f", {self.accepted} of {self.drafted} drafts accepted" if self.drafted else ""
        return f"{figures} ({self.computed} computed, {sum(self.generated)} generated{drafts})"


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
    same: Contender | None = None
    tuned: Contender | None = None


def race(workload: Workload, our_flags: str = "", *, alone: bool = False) -> Result:
    """All tuned flags run in the first round, and only the best of them after it."""
    ours = Contender("slotwise", inputs.SLOTWISE, our_flags)
    rivals = [
        Contender("llama-server", [inputs.built("llama-server")], flags)
        for flags in (() if alone else ("", *workload.tuned))
    ]
    first = workload.metrics[0]
    for number in range(workload.rounds):
        # The order turns round each time, so that a machine that drifts favours nobody.
        for contender in [ours, *rivals][:: -1 if number % 2 else 1]:
            started = time.perf_counter()
            contender.runs.append(run := measure(workload, contender))
            took = f"{time.perf_counter() - started:.0f} s"
            print(
                f"{workload.name} {number + 1} ({took}) {contender.label}: {run}", file=sys.stderr
            )
        for rival in rivals:
            check_equal_work(workload, ours.runs[-1], rival.runs[-1])
        rivals[1:] = sorted(rivals[1:], key=lambda rival: first.advantage(1, rival.median(0)))[:1]
    return Result(workload, ours, *rivals)


def measure(workload: Workload, contender: Contender) -> Run:
    flags = f"{workload.flags} {contender.flags}".split()
    with tempfile.TemporaryDirectory(prefix="slotwise-bench-") as folder:
        command = [*contender.program, "-m", workload.model(), *flags]
        server = Server(command, workload.env, Path(folder))
        try:
            server.start()
            server.chat(exactly(4, message("user", "Hello.")))
            server.replies.clear()
            run = tally(server, workload.run(server))
            server.stop()
            return run
        except RunFailed as error:
            print(server.log.read_text(errors="replace")[-2000:], file=sys.stderr)
            raise RunFailed(f"{contender.label}: {error}") from error
        finally:
            server.kill()


def tally(server: Server, figures: Sequence[float]) -> Run:
    return Run(
        figures,
        prompt_tokens=[reply.prompt_tokens for reply in server.replies],
        generated=[reply.generated for reply in server.replies],
        computed=server.total("prompt_n"),
        drafted=server.total("draft_n"),
        accepted=server.total("draft_n_accepted"),
        resident=server.resident(),
    )


def check_equal_work(workload: Workload, ours: Run, theirs: Run) -> None:
    if ours.prompt_tokens != theirs.prompt_tokens:
        raise RunFailed(f"prompt lengths differ: {ours.prompt_tokens} and {theirs.prompt_tokens}")
    if workload.equal_output and ours.generated != theirs.generated:
        raise RunFailed(f"reply lengths differ: {ours.generated} and {theirs.generated}")
