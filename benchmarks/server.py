"""One server process on the loopback interface, with a cache folder of its own."""

import os
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.client import HOST, TIMEOUT, Client, RunFailed

MIB = 2**20
GRACE = 2  # seconds in which a server must act on SIGTERM


class Server(Client):
    def __init__(self, command: Sequence[str | Path], env: Mapping[str, str], folder: Path) -> None:
        with socket.create_server((HOST, 0)) as probe:
            super().__init__(probe.getsockname()[1])
        self.command = [*command, "--host", HOST, "--port", str(self.port)]
        self.folder = folder
        self.cache = folder / "cache"
        self.log = folder / "log"
        inherited = {key: value for key, value in os.environ.items() if key[:7] != "LLAMA_A"}
        self.env = {**inherited, **env, "XDG_CACHE_HOME": str(self.cache)}

    def start(self) -> None:
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(self.command, env=self.env, stdout=log, stderr=log)
        deadline = time.monotonic() + TIMEOUT
        while self.process.poll() is None and time.monotonic() < deadline:
            if self.healthy():
                return
            time.sleep(0.02)
        raise RunFailed("the server did not start")

    def healthy(self) -> bool:
        with suppress(RunFailed):
            self.call("/health")
            return True
        return False

    def stop(self) -> None:
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(GRACE)
        # llama-server's signal handler takes the lock of its queue, and deadlocks if it interrupts
        # the holder. It then still listens, unlike a server that is saving its cache, and a second
        # signal ends it.
        if self.process.poll() is None and self.healthy():
            self.process.terminate()
        try:
            self.process.wait(60)
        except subprocess.TimeoutExpired:
            self.kill()
            raise RunFailed("the server did not stop") from None

    def kill(self) -> None:
        """The worker too, which would otherwise go on to save its cache."""
        if self.process.poll() is None:
            for child in psutil.Process(self.process.pid).children(True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            self.process.kill()
            self.process.wait()

    def resident(self) -> list[float]:
        """MiB in RAM for each process, the one that serves HTTP first."""
        root = psutil.Process(self.process.pid)
        return [each.memory_info().rss / MIB for each in (root, *root.children(True))]

    def on_disk(self) -> float:
        files = (path for path in self.cache.rglob("*") if path.is_file())
        return sum(path.stat().st_size for path in files) / MIB
