"""Race slotwise against llama-server, built from the same llama.cpp, over HTTP.

Both get the same flags and requests, and each run has a new process and an empty cache folder.
Progress goes to standard error, and a Markdown report to standard output as each workload ends.
The exit status is 1 if a run failed or the servers did unequal work; a missed goal is only shown.
"""

import argparse
import sys
import textwrap
from dataclasses import replace

from benchmarks import report
from benchmarks.client import RunFailed
from benchmarks.race import race
from benchmarks.workload import Workload
from benchmarks.workloads import WORKLOADS


def describe(workload: Workload) -> str:
    variables = "".join(f"{name}={value} " for name, value in workload.env.items())
    lines = [workload.method, f"Model: {workload.model.__doc__}"]
    lines.append(f"Both servers, {workload.rounds} rounds: {variables}{workload.flags}")
    if workload.tuned:
        lines.append(f"Also tried on llama-server: {', '.join(workload.tuned)}")
    return f"{workload.name}\n" + textwrap.indent("\n".join(lines), "    ")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="workloads (default: all)")
    parser.add_argument("--rounds", type=int, metavar="N", help="default: 3 to 15")
    parser.add_argument(
        "--against",
        choices=("tuned", "same", "none"),
        default="tuned",
        help="llama-server with the same flags and tuned (default), the first only, or not at all",
    )
    parser.add_argument("--flags", default="", help="for both servers, as in --flags='-t 8'")
    parser.add_argument("--ours", default="", metavar="FLAGS", help="for slotwise alone")
    parser.add_argument("--list", action="store_true", help="describe the workloads")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in WORKLOADS]:
        parser.error(f"no workload is named {unknown[0]}; choose from {', '.join(WORKLOADS)}")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def adjusted(workload: Workload, arguments: argparse.Namespace) -> Workload:
    return replace(
        workload,
        flags=f"{workload.flags} {arguments.flags}".strip(),
        rounds=arguments.rounds or workload.rounds,
        tuned=workload.tuned if arguments.against == "tuned" else (),
    )


def main() -> int:
    arguments = parse()
    workloads = [adjusted(WORKLOADS[name], arguments) for name in arguments.names or WORKLOADS]
    if arguments.list:
        print(*map(describe, workloads), sep="\n\n")
        return 0
    results, failures = [], []
    print(report.opening(arguments.flags), flush=True)
    try:
        for workload in workloads:
            try:
                results.append(race(workload, arguments.ours, alone=arguments.against == "none"))
                print(report.speeds(results[-1]), flush=True)
            except RunFailed as error:
                failures.append(f"{workload.name} **failed**: {error}")
                print(failures[-1], file=sys.stderr)
    except KeyboardInterrupt:
        failures.append("The run was interrupted.")
    print()
    print(*([report.closing(results)] if results else []), *failures, sep="\n\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
