"""A router, started by its script in configs/routers, in front of real replicas."""

import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx

from tests.support.server import wait_for

ROOT = Path(__file__).parents[2]
PROGRAMS = ROOT / ".venv" / "routers" / "bin"  # `make test-cluster` installs them


def _free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [str(each.getsockname()[1]) for each in sockets]


@contextmanager
def router(script, replicas, *flags):
    """Yields a client, once the router can reach every replica."""
    port, metrics_port = _free_ports(2)
    command = ["sh", ROOT / "configs" / "routers" / script, *flags, "--port", port]
    command += ["--prometheus-port", metrics_port, "--worker-urls", *(r.url for r in replicas)]
    environment = {"PATH": f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as http,
    ):

        def ready():
            assert process.poll() is None, f"{script} ended:\n{log.seek(0) or log.read()}"
            try:
                workers = http.get("/workers").json()["workers"]
            except httpx.TransportError:
                return False
            return sum(worker["is_healthy"] for worker in workers) == len(replicas)

        try:
            wait_for(ready)
            yield http
        finally:
            process.kill()
