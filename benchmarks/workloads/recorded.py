"""Recorded coding agents, on a simulated GPU or on a real model."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import takewhile, zip_longest
from pathlib import Path

import gguf

from benchmarks.client import Reply, RunFailed
from benchmarks.replay import agentperf, gpu, qwen, recordings
from benchmarks.replay.agents import Team, check_as_recorded, delegating
from benchmarks.replay.recordings import Recording, Turn
from benchmarks.server import Server
from benchmarks.workload import Metric, Workload, elapsed, throughput

RECORDED_REPLY, FREE_REPLY = 16_384, 1024  # the most tokens in each
DRAFT_ROOM = 128  # tokens that a slot needs beyond its reply

# llama-server's best flags that are known. Without checkpoints, an edit costs it the whole history.
CHECKPOINTS_OFF = "--ctx-checkpoints 0"
MTP = "--spec-type draft-mtp"
LOOKUP = "--spec-default"
# Without its cache in RAM it copies nothing, and computes again whatever has left the pool.
CACHE_OFF = "--cache-ram 0"
BEST = f"-kvu {CHECKPOINTS_OFF} {CACHE_OFF}"
BEST_MOE = f"{BEST} -ub 2048"
CACHING = f"-kvu {CHECKPOINTS_OFF} -ub 2048"


@dataclass(frozen=True)
class Options:
    recordings: Path | None = None  # or agentperf-local's
    model: Path | None = None  # or the weightless model on the simulated GPU
    speed: float | None = None  # or each profile's own
    turns: int | None = None  # or each job's own

    def read(self) -> list[Recording]:
        return recordings.read(self.recordings) if self.recordings else agentperf.read()


def from_the_start(recorded: Sequence[Recording], turns: int) -> list[Recording]:
    return [recording[:turns] for recording in recorded]


def to_the_brim(recorded: Sequence[Recording], turns: int) -> list[Recording]:
    return [recording[-turns:] for recording in recorded]


def in_turn(recorded: Sequence[Recording], turns: int) -> list[Recording]:
    rounds = zip_longest(*from_the_start(recorded, turns))
    return [[turn for each in rounds for turn in each if turn]]


def two_leads(recorded: Sequence[Recording], turns: int) -> list[list[Turn | Team]]:
    return [delegating(recorded[lead][:turns], recorded[lead + 2 :: 2]) for lead in (0, 1)]


@dataclass(frozen=True, kw_only=True)
class Job:
    name: str
    method: str
    goal: float  # against llama-server's best flags
    at_once: int
    turns: int
    recordings: int = 8
    cast: Callable[[Sequence[Recording], int], Sequence[Sequence[Turn | Team]]] = from_the_start
    context: int = 131_072
    slots: int = 4
    profile: gpu.Profile = gpu.MOE
    tuned: Sequence[str] = (BEST_MOE,)
    least_busy: float | None = None
    env: Mapping[str, str] = field(default_factory=dict)

    @property
    def offloads(self) -> bool:
        return self.profile is gpu.OFFLOAD

    @property
    def flags(self) -> str:
        return f"-c {self.context} -np {self.slots}" + (
            " --spec-type none" if self.offloads else ""
        )


FOUR = Job(
    name="recorded-four",
    method="Four agents at once work through eight recordings, for 12 turns of each.",
    goal=1.25,
    at_once=4,
    turns=12,
    least_busy=90,
)
DENSE = replace(
    FOUR,
    name="recorded-dense",
    method="The same, at a dense model's costs.",
    profile=gpu.DENSE,
    tuned=[BEST],
)
JOBS = (
    Job(
        name="recorded-one",
        method="One agent works through three recordings, for 14 turns of each.",
        goal=1.15,
        at_once=1,
        turns=14,
        recordings=3,
        context=65_536,
        slots=1,
    ),
    FOUR,
    DENSE,
    Job(
        name="recorded-offload",
        method="Three agents take two turns each, with the experts on the CPU and no drafts.\n"
        "The gap is the longest wait within any reply, after its first token.",
        goal=0.95,
        at_once=3,
        turns=2,
        recordings=3,
        context=65_536,
        profile=gpu.OFFLOAD,
        tuned=[BEST, BEST_MOE],
    ),
    Job(
        name="recorded-crowd",
        method="Eight agents at once share a pool that holds four. Each takes the last five turns\n"
        "of its recording that fit in a quarter of the pool.",
        goal=1,
        at_once=8,
        turns=5,
        cast=to_the_brim,
        context=65_536,
        tuned=[BEST_MOE, CACHING],
    ),
    Job(
        name="recorded-turns",
        method="Three agents take ten turns each, one request at a time. Row lists are off, as on\n"
        "Vulkan, so a server may move idle prompts to RAM.",
        goal=1,
        at_once=1,
        turns=10,
        recordings=3,
        cast=in_turn,
        tuned=[BEST_MOE, f"{CHECKPOINTS_OFF} {CACHE_OFF} -ub 2048"],
        env={"LLAMA_KV_ROWS_DISABLE": "1"},
    ),
    Job(
        name="recorded-compaction",
        method="Two agents take nine turns each. After three, each waits for three sub-agents of\n"
        "three turns. After six, it asks for a summary, and goes on from that.",
        goal=1,
        at_once=2,
        turns=9,
        cast=two_leads,
        tuned=[BEST_MOE, CACHING, f"-kvu {CACHE_OFF} -ub 2048"],
    ),
)


def workloads(options: Options) -> Iterator[Workload]:
    for job in JOBS:
        if not options.model:
            yield simulated(job, options)
        elif job is not DENSE:  # which differs from FOUR only in its simulated costs
            yield real(job, options, options.model)


def simulated(job: Job, options: Options, model: Callable[[], Path] = qwen.weightless) -> Workload:
    profile = replace(job.profile, speed=options.speed or job.profile.speed)
    team = cache(lambda: gather(job, options, model()))

    def run(server: Server) -> list[float]:
        before = gpu.counters(server.folder)
        replies = team().play(server, RECORDED_REPLY)
        device = gpu.counters(server.folder) - before
        print(f"The simulated device ran {device}.", file=sys.stderr)
        check_as_recorded(replies)
        return figures(job, server.replies, 100 * device.busy / elapsed(server.replies))

    # The simulated device cannot sample inside the graph.
    drafts = f"{MTP} {LOOKUP} --no-spec-draft-backend-sampling"
    return Workload(
        job.name,
        f"{job.method}\nThe GPU is simulated, and every reply must come back as recorded.",
        run,
        model,
        f"{job.flags} {gpu.FLAGS}",
        metrics(job, Metric("device busy", "%", floor=job.least_busy, compared=False)),
        tuned(job, drafts),
        job.env,
        rounds=1,
        equal_output=False,  # the text is equal, but a server may force it with other tokens
        simulate=lambda folder: gpu.install(folder, profile, model(), team().turns()),
        ours="-ub 2048",  # its default on a GPU, but its planner sees a CPU
    )


def real(job: Job, options: Options, file: Path) -> Workload:
    def model() -> Path:
        """the one given with --model"""
        return file

    team = cache(lambda: gather(job, options, qwen.weightless()))  # the same turns as in simulation

    def run(server: Server) -> list[float]:
        team().play(server, FREE_REPLY)
        return figures(job, server.replies, throughput(server.replies))

    return Workload(
        job.name,
        f"{job.method}\nThe model answers freely, so the servers generate unequal amounts.",
        run,
        model,
        job.flags + (" --cpu-moe" if job.offloads else ""),
        metrics(job, Metric("generated", "tokens/s")),
        tuned(job, f"{MTP} {LOOKUP}" if has_head(file) else LOOKUP),
        job.env,
        rounds=1,
        equal_output=False,
    )


def gather(job: Job, options: Options, model: Path) -> Team:
    """A recording ends where it outgrows a slot, which llama-server's defaults would refuse."""
    found, room = options.read(), job.context // job.slots - DRAFT_ROOM
    if len(found) < job.recordings:
        raise RunFailed(f"it takes {job.recordings} recordings, and the file has {len(found)}")

    def fits(turn: Turn) -> bool:
        return sum(map(len, qwen.tokens(model, turn))) <= room

    fitting = []
    for recording in found[: job.recordings]:
        if not fits(recording[0]):
            raise RunFailed(f"{recording[0].name} is longer than a slot's {room} tokens")
        fitting.append(list(takewhile(fits, recording)))
    return Team(job.cast(fitting, min(job.turns, options.turns or job.turns)), job.at_once)


def metrics(job: Job, second: Metric) -> list[Metric]:
    gap = [Metric("longest gap", "s")] if job.offloads else []
    return [Metric("all done", "s", tuned_goal=job.goal), second, *gap]


def figures(job: Job, replies: Sequence[Reply], second: float) -> list[float]:
    gap = [max(reply.longest_gap for reply in replies)] if job.offloads else []
    return [elapsed(replies), second, *gap]


def tuned(job: Job, drafts: str) -> list[str]:
    return [flags if job.offloads else f"{drafts} {flags}" for flags in job.tuned]


@cache
def has_head(model: Path) -> bool:
    return any(key.endswith(".nextn_predict_layers") for key in gguf.GGUFReader(model).fields)
