"""The one way to start a child process: a module of ours, with a socket to its parent.

A child ends with its parent, however that ends, and never gets the terminal's Ctrl-C.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any


def start(module: str, **options: Any) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Run a module that calls `attach`. The options are Popen's."""
    ours, theirs = socket.socketpair()
    with theirs:
        # -P: a folder named like a module must not be imported from where the user stands.
        command = [sys.executable, "-P", "-m", module, str(theirs.fileno())]
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], process_group=0, **options
        )
    return process, ours


def attach(on_orphaned: Callable[[], object] = lambda: os._exit(1)) -> int:
    """In the child: returns the socket's descriptor."""

    def watch_parent() -> None:
        os.read(sys.stdin.fileno(), 1)  # nothing is ever written, so this waits for the pipe's end
        on_orphaned()

    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it may still write to the terminal
    threading.Thread(target=watch_parent, daemon=True).start()
    return int(sys.argv[1])
