"""What reaches the log stays on its own line."""

import subprocess
import sys

SCRIPT = r"""
import logging
from slotwise.core import logs
logs.configure(jsonl=False, verbose=False, quiet=False, file=None)
text = "x\n00:00:00 error: forged\r\x1b[2J\u2028é"
logging.warning("tool %s", text)
logging.error("failed", exc_info=ValueError(text))
"""


def test_users_text_cannot_forge_a_line_or_drive_the_terminal():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, encoding="utf-8")
    warning, error, *traceback = done.stderr.splitlines()
    assert warning.endswith(r"tool x\n00:00:00 error: forged\r\x1b[2J\u2028é")
    assert error.endswith("error: failed")
    assert traceback == ["  ValueError: x", r"  00:00:00 error: forged\r\x1b[2J\u2028é"]
