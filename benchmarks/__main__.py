"""Race slotwise against llama-server, built from the same llama.cpp, over HTTP.

Both get the same flags and requests, and each run has a new process and an empty cache folder.
Progress goes to standard error, and a Markdown report to standard output as each workload ends.
The exit status is 1 if a run failed or the servers did unequal work; a missed goal is only shown.
"""

import argparse
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path

from benchmarks import inputs, report
from benchmarks.client import RunFailed
from benchmarks.race import Contender, llama_server, race, slotwise
from benchmarks.replay import recordings
from benchmarks.workload import Workload
from benchmarks.workloads import by_name, recorded


def describe(workload: Workload) -> str:
    variables = "".join(f"{name}={value} " for name, value in workload.env.items())
    lines = [workload.method, f"Model: {workload.model.__doc__}"]
    lines.append(f"Both servers, {workload.rounds} rounds: {variables}{workload.flags}")
    if workload.ours:
        lines.append(f"slotwise alone: {workload.ours}")
    if workload.tuned:
        lines.append(f"Also tried on llama-server: {', '.join(workload.tuned)}")
    return f"{workload.label}\n" + textwrap.indent("\n".join(lines), "    ")


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def factor(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError("must be above 0")
    return float(text)


def gguf_file(text: str) -> Path:
    try:
        recorded.has_head(Path(text))
    except (OSError, ValueError, IndexError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {text} as a GGUF: {error}") from error
    return Path(text)


def recordings_file(text: str) -> Path:
    try:
        if not recordings.read(Path(text)):
            raise argparse.ArgumentTypeError(f"{text} holds no recording")
    except RunFailed as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return Path(text)


def source_tree(text: str) -> Path:
    if not Path(text, "server/slotwise/__main__.py").is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a checkout of slotwise")
    return Path(text)


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="workloads (default: all)")
    parser.add_argument("--list", action="store_true", help="describe the workloads")
    parser.add_argument("--flags", default="", help="for both servers, as in --flags='-t 8'")
    parser.add_argument("--ours", default="", metavar="FLAGS", help="for slotwise alone")

    add = parser.add_mutually_exclusive_group().add_argument
    add("--rounds", type=count, metavar="N", help="default: 1 to 15")
    add("--max-rounds", type=count, metavar="N", help="shorten only the workloads that have more")

    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--against",
        choices=("tuned", "same", "none"),
        help="llama-server with the same flags and tuned (default), the first only, or not at all",
    )
    add("--baseline", type=source_tree, metavar="DIR", help="race another checkout of slotwise")

    group = parser.add_argument_group("recorded agents")
    add = group.add_argument
    add("--recordings", type=recordings_file, metavar="FILE", help="default: agentperf-local's")
    add("--turns", type=count, metavar="N", help="the most of each recording, for a quick check")
    add = group.add_mutually_exclusive_group().add_argument
    add("--model", type=gguf_file, metavar="FILE", help="a real model, and no simulation")
    add("--speed", type=factor, metavar="X", help="divides simulated costs (default: 4; offload 1)")
    return parser


def parse(argv: Sequence[str]) -> tuple[argparse.Namespace, list[Workload]]:
    parser = command_line()
    arguments = parser.parse_args(argv)
    given = {field.name: getattr(arguments, field.name) for field in fields(recorded.Options)}
    known = by_name(recorded.Options(**given))
    names = arguments.names or list(known)
    if unknown := [name for name in names if name not in known]:
        parser.error(f"no workload is named {unknown[0]}; choose from {', '.join(known)}")
    options = [name for name, value in given.items() if value]
    if options and not any(job.name in names for job in recorded.JOBS):
        parser.error(f"--{options[0]} only applies to the recorded workloads")
    return arguments, [adjusted(known[name], arguments) for name in names]


def adjusted(workload: Workload, arguments: argparse.Namespace) -> Workload:
    if arguments.baseline:  # the goals are set against llama-server
        metrics = [replace(metric, goal=None, tuned_goal=None) for metric in workload.metrics]
        workload = replace(workload, metrics=metrics, tuned=())
    return replace(
        workload,
        flags=f"{workload.flags} {arguments.flags}".strip(),
        rounds=arguments.rounds or min(workload.rounds, arguments.max_rounds or workload.rounds),
        tuned=() if arguments.against in ("same", "none") else workload.tuned,
    )


def contenders(workload: Workload, arguments: argparse.Namespace) -> list[Contender]:
    ours = slotwise(inputs.ROOT, flags=f"{workload.ours} {arguments.ours}".strip())
    if arguments.baseline:
        return [ours, slotwise(arguments.baseline, "baseline", workload.ours)]
    if arguments.against == "none":
        return [ours]
    return [ours, *map(llama_server, ["", *workload.tuned])]


def main(argv: Sequence[str]) -> int:
    arguments, workloads = parse(argv)
    if arguments.list:
        print(*map(describe, workloads), sep="\n\n")
        return 0
    results, failures = [], []
    print(report.opening("Baseline" if arguments.baseline else "llama-server", argv), flush=True)
    try:
        for workload in workloads:
            try:
                results.append(race(workload, *contenders(workload, arguments)))
                print(report.speeds(results[-1]), flush=True)
            except RunFailed as error:
                failures.append(f"{workload.label} **failed**: {error}")
                print(failures[-1], file=sys.stderr)
    except KeyboardInterrupt:
        failures.append("The run was interrupted.")
    print()
    print(*([report.closing(results)] if results else []), *failures, sep="\n\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
