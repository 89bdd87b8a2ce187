"""The `slotwise` command, run to its end."""

import os
import subprocess
import sys


def slotwise(*words, stdin="", env=None, cwd=None):
    inherited = {name: value for name, value in os.environ.items() if "LLAMA_A" not in name}
    return subprocess.run(
        [sys.executable, "-m", "slotwise", *map(str, words)],
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        env=inherited | (env or {}),
        cwd=cwd,
        timeout=150,
    )


def refusal(*words, **options):
    """The one line with which the command fails."""
    done = slotwise(*words, **options)
    assert done.returncode == 1, done.stderr
    assert done.stdout == ""
    assert done.stderr.count("\n") == 1, done.stderr
    return done.stderr.removeprefix("slotwise: ").strip()
