"""The default recordings: those in Artificial Analysis's agentperf-local (Apache-2.0).

The wheel is only read as an archive. Nothing in it is installed or run.
"""

import hashlib
import subprocess
import sys
import zipfile
from functools import cache
from pathlib import Path

from benchmarks import inputs
from benchmarks.client import RunFailed
from benchmarks.replay.recordings import Recording, parse

VERSION = "0.3.4"
SHA256 = "a2562d0cc5449fa801d45053a80f634d4b23e540f3d78b3beac14b498f371c5d"
FOLDER = "agentperf_local/data/replays/agentperf-default-v1/traces"
# Two agents were recorded. They alternate here, so that a job that takes only a few gets both.
TASKS = (
    "django__django-14500",
    "task_meeting_council_budget",
    "django__django-15851",
    "task_k8s_debugging",
    "sphinx-doc__sphinx-10614",
    "task_meeting_council_votes",
    "task_skill_search",
    "task_meeting_searchable_index",
)


@cache
def read() -> list[Recording]:
    """A task's file has a line for each request, and the last holds the whole history."""
    wheel = inputs.cached(f"agentperf_local-{VERSION}-py3-none-any.whl", _download)
    with zipfile.ZipFile(wheel) as archive:
        return [
            parse(task, archive.read(f"{FOLDER}/{task}.jsonl").splitlines()[-1]) for task in TASKS
        ]


def _download(wheel: Path) -> None:
    package = f"agentperf-local=={VERSION}"
    pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:"]
    command = [*pip, "--python-version", "3.12", "-d", str(wheel.parent), package]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RunFailed(f"cannot download {package}; try --recordings: {done.stderr[-500:]}")
    if hashlib.sha256(wheel.read_bytes()).hexdigest() != SHA256:
        raise RunFailed(f"{wheel.name} does not match its checksum")
