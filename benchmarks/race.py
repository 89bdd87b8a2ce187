"""Run one workload on each contender in turn, round after round."""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import inputs
from benchmarks.client import RunFailed
from benchmarks.server import Server
from benchmarks.workload import Workload, exactly, message


@dataclass(frozen=True)
class Run:
    figures: Sequence[float]
    prompt_tokens: list[int]  # for each request, shortest first; `generated` is in that order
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
    env: Mapping[str, str] = field(default_factory=dict)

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


def slotwise(tree: Path, name: str = "slotwise", flags: str = "") -> Contender:
    """The slotwise of a source tree, on this environment's packages and llama.cpp."""
    path = [str(tree.resolve() / "server"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return Contender(name, inputs.SLOTWISE, flags, env={"PYTHONPATH": os.pathsep.join(path)})


def llama_server(flags: str = "") -> Contender:
    return Contender("llama-server", [inputs.built("llama-server")], flags)


def race(workload: Workload, ours: Contender, *others: Contender) -> Result:
    """Rivals after the first are tuned. All run in the first round, and only the best after it."""
    rivals = list(others)
    first = workload.metrics[0]
    for number in range(workload.rounds):
        # The order turns round each time, so that a machine that drifts favours nobody.
        for contender in [ours, *rivals][:: -1 if number % 2 else 1]:
            started = time.perf_counter()
            contender.runs.append(run := measure(workload, contender))
            took = f"{time.perf_counter() - started:.0f} s"
            print(
                f"{workload.label} {number + 1} ({took}) {contender.label}: {run}", file=sys.stderr
            )
        for rival in rivals:
            check_equal_work(workload, ours.runs[-1], rival.runs[-1])
        rivals[1:] = sorted(rivals[1:], key=lambda rival: first.advantage(1, rival.median(0)))[:1]
    return Result(workload, ours, *rivals)


def measure(workload: Workload, contender: Contender) -> Run:
    flags = f"{workload.flags} {contender.flags}".split()
    with tempfile.TemporaryDirectory(prefix="slotwise-bench-") as folder:
        command = [*contender.program, *models(workload, Path(folder)), *flags]
        device = workload.simulate(Path(folder)) if workload.simulate else {}
        server = Server(command, {**workload.env, **contender.env, **device}, Path(folder))
        try:
            server.start()
            server.chat(exactly(4, message("user", "Hello."), model="first"))
            server.replies.clear()
            run = tally(server, workload.run(server))
            server.stop()
            return run
        except RunFailed as error:
            print(server.log.read_text(errors="replace")[-2000:], file=sys.stderr)
            raise RunFailed(f"{contender.label}: {error}") from error
        finally:
            server.kill()


def models(workload: Workload, folder: Path) -> list[str | Path]:
    """The flags that name them."""
    if not workload.second:
        projector = ["--mmproj", workload.projector()] if workload.projector else []
        return ["-m", workload.model(), *projector]
    (folder / "models").mkdir()
    for name, model in ("first", workload.model), ("second", workload.second):
        (folder / "models" / f"{name}.gguf").symlink_to(model())
    return ["--models-dir", folder / "models"]


def tally(server: Server, figures: Sequence[float]) -> Run:
    # Agents that work at once send their requests in another order on each server.
    replies = sorted(server.replies, key=lambda reply: reply.prompt_tokens)
    return Run(
        figures,
        prompt_tokens=[reply.prompt_tokens for reply in replies],
        generated=[reply.generated for reply in replies],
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
